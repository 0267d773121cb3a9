"""Refuses a chat with parts that the template would leave out without a word."""

import functools
import re
from collections.abc import Callable

from llmtune.data.layouts import Chat
from llmtune.data.messages import REASONING_FIELDS, Message
from llmtune.data.rendering import MARK, ChatRenderer
from llmtune.errors import UsageError

_SHAPES_KEPT = 10_000
_WORD = re.compile(r"\w+")


class TemplateSupport:
    """Renders each shape of chat once, with a mark in place of every text, and looks for the marks."""

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        self._supported: set[tuple[object, ...]] = set()

    def check(self, chat: Chat) -> None:
        shape = (bool(chat.tools), *map(_shape, chat.messages))
        if shape not in self._supported:
            if lost := self._find_lost(chat):
                raise UsageError(
                    f"the chat template leaves out {lost}, which this row has. "
                    "Use a template that writes them, such as --template chatml."
                )
            if len(self._supported) < _SHAPES_KEPT:
                self._supported.add(shape)

    def _find_lost(self, chat: Chat) -> str | None:
        """A part must be there when it is generated or first answered. Later it may be dropped."""
        marks: dict[str, str] = {}  # that have not been looked for -> what each stands for

        def mark(what: str, number: object) -> str:
            marks[text := f"{MARK}{number}x{len(marks)}x"] = what
            return text

        function = {"description": "Looks.", "parameters": {"type": "object", "properties": {}}}
        tools = (
            [{"type": "function", "function": {"name": mark("tool definitions", ""), **function}}]
            if chat.tools
            else None
        )
        messages: list[Message] = []
        for index, message in enumerate(chat.messages):
            messages.append(_marked(message, functools.partial(mark, number=index)))
            is_answer = message["role"] == "assistant"
            if (is_answer and index) or index == len(chat.messages) - 1:
                text = self._renderer.text(Chat(messages, tools), open_answer=not is_answer)
                if lost := next((what for each, what in marks.items() if each not in text), None):
                    return lost
                marks.clear()
        return None


def is_written(content: str, text: str) -> bool:
    """Whether the template kept a message's words. It may trim them, and rewrite reasoning's tags."""
    if content.strip() in text:
        return True
    text = text.casefold()
    return all(word in text or "think" in word for word in _WORD.findall(content.casefold()))


def _shape(message: Message) -> tuple[object, ...]:
    reasoning = tuple(name for name in REASONING_FIELDS if message.get(name))
    content = message["content"]
    return (
        message["role"],
        bool(content),
        "</think>" in content,
        len(message.get("tool_calls", ())),
        reasoning,
    )


def _marked(message: Message, mark: Callable[[str], str]) -> Message:
    role, marked = message["role"], dict(message)
    if message["content"]:
        beside = " beside a tool call" * ("tool_calls" in message)
        marked["content"] = mark("tool results" if role == "tool" else f"{role} messages{beside}")
    if role != "assistant":
        return marked
    if "</think>" in message["content"]:
        marked["content"] = f"<think>\n{mark('<think> blocks')}\n</think>\n\n{marked['content']}"
    for name in REASONING_FIELDS:
        if message.get(name):
            marked[name] = mark(f"the field {name}")
    if calls := message.get("tool_calls"):
        what = "several tool calls in one message" if calls[1:] else "tool calls"
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": mark(what)}} for call in calls
        ]
    return marked
