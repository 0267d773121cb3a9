"""Prepares a record's chat for tokenizing, and refuses parts that the template would silently leave out."""

import bisect
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.config.data_options import ChatConfig
from llmtune.data.chat.rendering import MARK, ChatRenderer, prints_date
from llmtune.data.chat.templates import apply_template_options
from llmtune.data.chat.tokenizing import any_of
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import REASONING_FIELDS, Message, as_text
from llmtune.data.readers.records import Record, texts_in
from llmtune.data.report import Report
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
                    f"the chat template leaves out {lost}, which this record has. "
                    "Use a template that writes them, such as --template chatml."
                )
            if len(self._supported) < _SHAPES_KEPT:
                self._supported.add(shape)

    def _find_lost(self, chat: Chat) -> str | None:
        """Names a part that the template drops before the next completion is written. Later it may go."""
        marks: dict[str, str] = {}  # each mark not yet looked for -> what it stands for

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
            is_completion = message["role"] == "assistant"
            if (is_completion and index) or index == len(chat.messages) - 1:
                text = self._renderer.text(Chat(messages, tools), add_generation_prompt=not is_completion)
                if lost := next((what for each, what in marks.items() if each not in text), None):
                    return lost
                marks.clear()
        return None


def is_written(content: str, text: str) -> bool:
    """Tells whether the template kept a message's words. It may trim them, and rewrite reasoning tags."""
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
        beside = " beside a tool call" if "tool_calls" in message else ""
        marked["content"] = mark("tool results" if role == "tool" else f"{role} messages{beside}")
    if role != "assistant":
        return marked
    if "</think>" in message["content"]:
        marked["content"] = f"<think>\n{mark('<think> blocks')}\n</think>\n\n{marked['content']}"
    for name in REASONING_FIELDS:
        if message.get(name):
            marked[name] = mark(f"the field {name}")
    if calls := message.get("tool_calls"):
        what = "several tool calls in one message" if len(calls) > 1 else "tool calls"
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": mark(what)}} for call in calls
        ]
    return marked


_FLAGS = ("system_prompt", "source_prefix", "max_source_length", "max_target_length")


def open_shaper(
    tokenizer: PreTrainedTokenizerBase,
    stops: Sequence[int],
    config: ChatConfig,
    first_record: Mapping[str, Any] | None = None,
    today: date | None = None,
) -> "Shaper":
    """Installs the chat template on the tokenizer. If it prints a date, that is `today` by default."""
    template = apply_template_options(tokenizer, config, first_record)
    if prints_date(tokenizer) and (day := config.template_date or today):
        config, template = config.replace(template_date=day), f"{template}, dated {day}"
    renderer = ChatRenderer(tokenizer, stops, config.split_special_tokens, config.template_date)
    return Shaper(renderer, config, f"{template}; completions end in {tokenizer.decode([renderer.end_id])}")


class Shaper:
    """Applies the flags that change a chat, such as `--system_prompt`, before its renderer tokenizes it."""

    def __init__(self, renderer: ChatRenderer, config: ChatConfig, description: str = "") -> None:
        self.config, self.description = config, description
        self.renderer, self._support = renderer, TemplateSupport(renderer)
        self._system, self._prefix = config.system_prompt, config.source_prefix
        self._most_source, self.most_target = config.max_source_length, config.max_target_length
        self.settings: dict[str, Any] = {name: getattr(config, name) for name in _FLAGS} | renderer.settings
        special = (
            token.content for token in renderer.tokenizer.added_tokens_decoder.values() if token.special
        )
        self._control = any_of(special)
        self._read_as = "text" if config.split_special_tokens else "that token; see --split_special_tokens"

    def shape(self, chat: Chat, record: Record, report: Report, is_prompt: bool = False) -> Chat | None:
        """Returns the chat, or None if no prompt fits. In a mere prompt, earlier reasoning may be dropped."""
        chat = instructed(chat, self._system, self._prefix)
        messages = chat.messages
        self._support.check(Chat(list(map(_without_reasoning, messages)), chat.tools) if is_prompt else chat)
        if not self.renderer.is_plain and not all(
            messages[place]["content"].strip() for place in _places_of("user", messages)
        ):
            report.note("have an empty or missing question", record)
        said = [
            self.renderer.without_end_token(each) if each["role"] == "assistant" else each
            for each in messages
        ]
        text = "\n".join(texts_in([said, chat.tools]))
        as_text(text, "messages")  # a tool's arguments and schemas have not been looked at yet
        if found := self._control.search(text):
            report.note(
                f"have the control token {found[0]} in a message, which is read as {self._read_as}", record
            )
        return self._fit_source(chat, record, report, is_prompt) if self._most_source else chat

    def _fit_source(self, chat: Chat, record: Record, report: Report, is_prompt: bool) -> Chat | None:
        limit, messages = self._most_source or 0, chat.messages
        completions = [] if is_prompt else _places_of("assistant", messages)
        end = completions[-1] if completions else len(messages)

        def fits(candidate: list[Message]) -> bool:
            return len(self.renderer.ids(Chat(candidate, chat.tools), add_generation_prompt=True)) <= limit

        if not end or fits(messages[:end]):
            return chat
        if shorter := _shortened(messages[:end], fits):
            report.note_cut(f"had their prompt cut to --max_source_length {limit}", record)
            return Chat(shorter + messages[end:], chat.tools)
        report.note(f"were dropped: no question fits in --max_source_length {limit}", record)
        return None


def _shortened(prompt: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message] | None:
    """Drops the oldest exchanges, then the end of the last question. The template's own tokens stay."""
    if not (users := _places_of("user", prompt)):
        return None
    opening, (question, *rest) = prompt[: users[0]], prompt[users[-1] :]
    first = bisect.bisect_left(users, True, key=lambda user: fits(opening + prompt[user:]))
    if first < len(users):
        return opening + prompt[users[first] :]

    def cut_to(length: int) -> list[Message]:
        return [*opening, question | {"content": question["content"][:length]}, *rest]

    lengths = range(1, len(question["content"]) + 1)
    length = bisect.bisect_left(lengths, True, key=lambda length: not fits(cut_to(length)))
    return cut_to(length) if length else None


def instructed(chat: Chat, system_prompt: str | None, source_prefix: str | None) -> Chat:
    messages = list(chat.messages)
    if system_prompt and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    if source_prefix and (users := _places_of("user", messages)):
        messages[users[0]] = messages[users[0]] | {"content": source_prefix + messages[users[0]]["content"]}
    return Chat(messages, chat.tools)


def _without_reasoning(message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return kept | {"content": message["content"].rpartition("</think>")[2]}


def _places_of(role: str, messages: list[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if message["role"] == role]
