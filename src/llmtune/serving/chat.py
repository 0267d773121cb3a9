"""Runs `llmtune chat`. Completions stream to `out` as plain text, and everything else goes to the log."""

import logging
import random
import re
import sys
from contextlib import redirect_stdout, suppress
from typing import TextIO

from llmtune.config.command_options import Request
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message
from llmtune.data.formats.values import as_text
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError
from llmtune.generation.generator import Generator
from llmtune.runs.samples import printable
from llmtune.serving.decoding import choose_decoding
from llmtune.serving.model import Model
from llmtune.training import terminal

logger = logging.getLogger(__name__)

_COMMANDS = "/clear forgets the chat, /exit ends it, and Ctrl-C stops a reply."


def run(request: Request, out: TextIO) -> None:
    question = request.prompt if request.prompt is not None or sys.stdin.isatty() else _piped()
    if question is not None and not question.strip():
        raise UsageError("The prompt is empty. Give --prompt TEXT, or pipe text in.")
    model = Model.open(request)
    model.require_language_model("a chat")
    with model.running():
        conversation = Conversation(request, model, out)
        if question is None:
            terminal.show_facts(model.facts)
            terminal.say(_COMMANDS, "dim")
            _converse(conversation, out)
        else:
            conversation.reply(question)


class Conversation:
    def __init__(self, request: Request, model: Model, out: TextIO) -> None:
        self.history: list[Message] = []
        self._model, self._out, self._seeds = model, out, random.Random(request.seed)
        self._shaper, decoding = model.use_template(), choose_decoding(request, model.source.generation)
        model.facts["decoding"] = str(decoding)
        self._renderer, self._longest = self._shaper.renderer, model.longest
        # The template may refuse the system prompt, which should show before the weights are loaded.
        self._prompt_for([{"role": "user", "content": "Hello"}], 0)
        self._generator = Generator(model.load().scorer, self._renderer.stops, decoding, 1, self._longest)

    def reply(self, question: str) -> None:
        """Streams the model's reply. Any text written before a Ctrl-C stays in the history."""
        asked = [*self.history, {"role": "user", "content": as_text(question, "prompt")}]
        prompt = self._prompt_for(asked, self._generator.decoding.max_new_tokens)
        ids: list[int] = []
        shown = ""

        def show(text: str) -> None:
            nonlocal shown
            if text.startswith(shown):  # or an unfinished character has blanked out the bytes before it
                print(printable(text[len(shown) :]), end="", file=self._out, flush=True)
                shown = text

        def on_token(token: int) -> None:
            ids.append(token)
            show(self._renderer.completion_text(prompt, ids).rstrip("\ufffd"))

        try:
            self._generator.generate([prompt], [self._seeds.getrandbits(63)], self._model.budget, on_token)
            show(self._renderer.completion_text(prompt, ids))
        finally:
            print(file=self._out)
            self.history = [*asked, {"role": "assistant", "content": shown}]
        if not self._renderer.has_stopped(ids):
            logger.warning("The completion was cut off after %d tokens. See --max_new_tokens.", len(ids))

    def _prompt_for(self, messages: list[Message], completion_tokens: int) -> list[int]:
        """Builds the prompt. It drops the oldest exchanges, with a warning, to leave room for the reply."""
        limit, report = self._longest, Report(name="chat")
        wanted = limit - min(completion_tokens, limit // 2)
        for first in range(0, len(messages), 2):
            chat = self._shaper.shape(Chat(messages[first:]), Record("chat", {}, {}), report, is_prompt=True)
            if chat is None:
                raise UsageError("No question fits in --max_source_length.")
            if len(ids := self._renderer.ids(chat, add_generation_prompt=True)) <= wanted:
                break
        if len(ids) >= limit:
            raise UsageError(f"The prompt has {len(ids):,} tokens, and there is room for {limit - 1:,}.")
        if first:
            logger.warning("To fit in %d tokens, the first %d exchanges are left out.", limit, first // 2)
        for note in report.notes:
            logger.warning("Messages %s.", note)
        return ids


def _converse(conversation: Conversation, out: TextIO) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing and a history)
    while True:
        try:
            with redirect_stdout(out):
                line = input("\n> ")
        except EOFError:
            print(file=out)
            return
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            conversation.history = []
            terminal.say("The chat is cleared.", "dim")
        elif re.fullmatch(r"/\w*", line.strip()):
            terminal.say(_COMMANDS, "dim")
        elif line.strip():
            try:
                with suppress(KeyboardInterrupt):
                    conversation.reply(line)
            except UsageError as error:  # the next message may be fine
                logger.warning("%s", error)


def _piped() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeError as error:
        raise UsageError(f"The piped input is not {sys.stdin.encoding} text: {error}.") from None
