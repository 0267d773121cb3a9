"""Runs `llmtune chat`. Answers stream to `out`, reasoning to stderr, and the rest to the log."""

import json
import logging
import re
import sys
from contextlib import redirect_stdout, suppress
from typing import TextIO

from llmtune.commands.inference.assistant import Assistant
from llmtune.commands.inference.model import Model
from llmtune.core import console
from llmtune.core.config.command_options import Request
from llmtune.core.text import printable
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import place_images
from llmtune.data.formats.messages import Message
from llmtune.data.formats.values import as_text
from llmtune.errors import UsageError
from llmtune.result import Reply

logger = logging.getLogger(__name__)

_COMMANDS = (
    "/image FILE adds an image to the next message, /clear forgets the chat, /exit ends it, and Ctrl-C stops "
    "a reply."
)


def run(request: Request, out: TextIO) -> None:
    question = request.prompt if request.prompt is not None or sys.stdin.isatty() else _piped()
    if question is not None and not question.strip():
        raise UsageError("The prompt is empty. Give --prompt TEXT, or pipe text in.")
    model = Model.open(request)
    with model.running():
        conversation = TerminalChat(request, Assistant(request, model), out)
        if question is None:
            console.show_summary(model.summary)
            console.say(_COMMANDS, "dim")
            _converse(conversation, out)
        else:
            conversation.say(question)


class TerminalChat:
    """llmtune runs no tool. The user types the result of each call."""

    def __init__(self, request: Request, assistant: Assistant, out: TextIO) -> None:
        self._request, self._assistant, self._out = request, assistant, out
        self.clear()
        self.images.extend(request.image)

    def clear(self) -> None:
        self.images: list[str] = []  # for the next message
        self._history: list[Message] = []
        self._unanswered: list[Message] = []  # tool calls

    @property
    def cue(self) -> str:
        name = self._unanswered[0]["function"]["name"] if self._unanswered else None
        return printable(f"\nresult of {name}> " if name else "\n> ")

    def say(self, line: str) -> None:
        """Adds the user's message or a tool's result, and streams the reply if one is due."""
        message: Message = {"role": "user", "content": as_text(line, "prompt")}
        if images := self.images:
            self.images, placed = [], [message]
            place_images(placed, {"images": images})
            [message] = placed
        if self._unanswered:
            call = self._unanswered[0]
            message |= {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}
        messages, pieces = [*self._history, message], list[str]()
        if len(self._unanswered) > 1:
            self._history, self._unanswered = messages, self._unanswered[1:]
            return

        thoughts = list[str]()

        def show_reasoning(text: str) -> None:
            thoughts.append(text)
            print(printable(text), end="", file=sys.stderr, flush=True)

        def show(text: str) -> None:
            if text and any(thoughts) and not any(pieces):
                print("\n", file=sys.stderr, flush=True)
            pieces.append(text)
            print(printable(text), end="", file=self._out, flush=True)

        chat = Chat(messages, self._assistant.tools)
        try:
            reply = self._assistant.reply(chat, self._request, on_text=show, on_reasoning=show_reasoning)
        except KeyboardInterrupt:  # what was written stays in the history
            self._end(messages, Reply("".join(pieces)))
            raise
        self._end(messages, reply)

    def _end(self, messages: list[Message], reply: Reply) -> None:
        if reply or not reply.tool_calls:
            print(file=self._out)
        for call in reply.tool_calls:
            print(printable(json.dumps(vars(call), ensure_ascii=False)), file=self._out)
        self._history, self._unanswered = [*messages, reply.message], reply.message.get("tool_calls", [])


def _converse(conversation: TerminalChat, out: TextIO) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing and a history)
    while True:
        try:
            with redirect_stdout(out):
                line = input(conversation.cue)
        except EOFError:
            print(file=out)
            return
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            conversation.clear()
            console.say("The chat is cleared.", "dim")
        elif line.strip().startswith("/image "):
            conversation.images.append(line.strip().removeprefix("/image ").strip())
        elif re.fullmatch(r"/\w*", line.strip()):
            console.say(_COMMANDS, "dim")
        elif line.strip():
            try:
                with suppress(KeyboardInterrupt):
                    conversation.say(line)
            except UsageError as error:  # the next message may be fine
                logger.warning("%s", error)


def _piped() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeError as error:
        raise UsageError(f"The piped input is not {sys.stdin.encoding} text: {error}.") from None
