"""Runs a chat template, and gives it each message in the shape that it takes."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.core import compat
from llmtune.data.chat.reasoning import REASONING, ReasoningFormat
from llmtune.data.chat.reasoning_probe import find_format
from llmtune.data.chat.samples import CALL, COMPLETION, MARK, QUESTION, TOOL
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import as_parts
from llmtune.data.formats.messages import Message
from llmtune.data.formats.unknown import mentions
from llmtune.errors import UsageError, first_line

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NO_OPTIONS = {
    "messages",
    "bos_token",
    "eos_token",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
} - {"documents"}


def is_option(template: str, name: str) -> bool:
    return name not in _NO_OPTIONS and mentions(template, name)


def prints_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def _dated(template: str, today: date) -> str:
    """Writes a fixed date into the template, because transformers would read the clock at each call."""
    return _CLOCK.sub(lambda call: repr(today.strftime(call[2])), template)


def _with_text_arguments(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: date) -> None:
        self.tokenizer = tokenizer
        self.defuse: Callable[[Any], Any] | None = None  # breaks up the special tokens in a chat's texts
        # A tokenizer may have a second template for chats with tools.
        self.sources = [_dated(tokenizer.get_chat_template(tools=tools), today) for tools in (None, [TOOL])]
        self.source = "".join(self.sources)
        self._variables = {**tokenizer.special_tokens_map, "tools": None, "documents": None}
        self._takes_only_parts = self._takes_text_arguments = False
        if not self._writes_texts():  # some templates of multimodal models take no plain text
            self._takes_only_parts = True
            self._takes_only_parts = self._writes_texts()
        if not self._attempt(call := Chat([QUESTION, CALL], [TOOL])):  # DeepSeek's take a call's JSON as text
            self._takes_text_arguments = True
            self._takes_text_arguments = bool(self._attempt(call))

    @functools.cached_property
    def reasoning(self) -> ReasoningFormat:
        return find_format(self.source, self._attempt)

    def text(self, chat: Chat, add_generation_prompt: bool, may_skip_tokenizer: bool) -> str:
        is_bare = not (chat.tools or chat.options) and all(len(message) == 2 for message in chat.messages)
        if may_skip_tokenizer and not self._takes_only_parts and is_bare and chat.messages:
            # With only roles and texts, skipping transformers' conversions halves the time.
            with suppress(Exception):  # the call below reports the error
                return compat.compile_template(self.sources[0]).render(
                    messages=chat.messages, add_generation_prompt=add_generation_prompt, **self._variables
                )
        return self.apply(chat, add_generation_prompt, tokenize=False)

    def apply(
        self, chat: Chat, add_generation_prompt: bool, style: ReasoningFormat | None = None, **options: Any
    ) -> Any:
        """Calls `apply_chat_template` with the options. A `style` stands in for the template's own."""
        chat = chat.of([as_parts(message, self._takes_only_parts) for message in chat.messages])
        if self.defuse:
            chat = Chat(*map(self.defuse, (chat.messages, chat.tools, chat.options)))
        if self._takes_text_arguments:
            chat = chat.of(list(map(_with_text_arguments, chat.messages)))
        if any(REASONING in message for message in chat.messages):
            chat = chat.of(list(map((style or self.reasoning).handed, chat.messages)))
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=add_generation_prompt,
                chat_template=self.sources[bool(chat.tools)],
                **{name: value for name, value in chat.options.items() if is_option(self.source, name)},
                **options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UsageError(f"the chat template failed: {first_line(error)}") from None

    def _attempt(
        self, chat: Chat, add_generation_prompt: bool = False, style: ReasoningFormat | None = None
    ) -> str:
        """Returns no text if the template refuses the chat."""
        with suppress(UsageError):
            return self.apply(chat, add_generation_prompt, style, tokenize=False)
        return ""

    def _writes_texts(self) -> bool:
        text = self._attempt(Chat([QUESTION, COMPLETION]))
        return MARK in text and QUESTION["content"] in text
