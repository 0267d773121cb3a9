"""Refuses a chat with parts that the template would leave out without a word."""

from collections.abc import Iterator

from llmtune.data.layouts import Chat
from llmtune.data.rendering import CALL, MARK, QUESTION, RESULT, TOOL, ChatRenderer
from llmtune.errors import UsageError

_REPLY = {"role": "assistant", "content": "Hi"}
_MARKED_TOOL = {**TOOL, "function": {"name": MARK, "description": "", "parameters": {"properties": {}}}}
_MARKED_CALL = {**CALL["tool_calls"][0], "function": {"name": MARK, "arguments": {}}}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# A chat for each feature, with the mark only where that feature is written.
_PROBES = {
    "system messages": Chat([{"role": "system", "content": MARK}, QUESTION]),
    "developer messages": Chat([{"role": "developer", "content": MARK}, QUESTION]),
    "tool definitions": Chat([QUESTION], [_MARKED_TOOL]),
    "tool calls": Chat([QUESTION, {**CALL, "tool_calls": [_MARKED_CALL]}], [TOOL]),
    "tool results": Chat([QUESTION, CALL, {**RESULT, "content": MARK}], [TOOL]),
    "<think> blocks": Chat([QUESTION, {**_REPLY, "content": f"<think>\n{MARK}\n</think>\n\nHi"}]),
    **{f"the field {name}": Chat([QUESTION, {**_REPLY, name: MARK}]) for name in _REASONING_FIELDS},
}


class TemplateSupport:
    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        self._supported: set[str] = set()

    def check(self, chat: Chat) -> None:
        for feature in _features(chat):
            if feature not in self._supported and MARK not in self._renderer.text(_PROBES[feature]):
                raise UsageError(
                    f"the chat template leaves out {feature}, which this row has. "
                    "Use a template that writes them, such as --template chatml."
                )
            self._supported.add(feature)


def _features(chat: Chat) -> Iterator[str]:
    if chat.tools:
        yield "tool definitions"
    for message in chat.messages:
        if message["role"] in ("system", "developer"):
            yield f"{message['role']} messages"
        elif message["role"] == "tool":
            yield "tool results"
        elif message["role"] == "assistant":
            if "tool_calls" in message:
                yield "tool calls"
            if "</think>" in message["content"]:
                yield "<think> blocks"
            yield from (f"the field {name}" for name in _REASONING_FIELDS if message.get(name))
