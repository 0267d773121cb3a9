"""Encodes prompts for a model to complete, from any chat or preference record, or from bare text."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Context, Example, TokenSequence, shared_length
from llmtune.data.formats.layouts import (
    COMPLETION_COLUMNS,
    PROMPT_COLUMNS,
    Chat,
    UnknownLayout,
    complete_chat,
    read_chat,
    read_context,
    read_turns,
)
from llmtune.data.formats.messages import Message
from llmtune.data.formats.preferences import PAIR_COLUMNS, read_ranking
from llmtune.data.readers.records import Record, plain_name
from llmtune.data.report import Report
from llmtune.errors import UsageError
from llmtune.result import ToolCall


@dataclass(frozen=True)
class Prompt(Example):
    """A prompt has one sequence, which ends where the completion begins, and all that a reward is given."""

    messages: list[Message]  # an assistant's at the end is a prefill, which the completion continues
    tools: list[dict[str, Any]] | None
    is_text: bool  # the record has a string, rather than messages
    columns: dict[str, Any]  # the whole record
    options: dict[str, Any] | None = field(default=None, kw_only=True)  # the record's own, for the template
    # The messages without the run's system prompt and source prefix, if it has either.
    uninstructed: list[Message] | None = field(default=None, kw_only=True, compare=False)

    @property
    def question(self) -> Chat:
        """Returns the record's own chat, to which a reward model, a judge or a teacher adds its format."""
        return Chat(self.uninstructed or self.messages, self.tools, self.options or {})

    @property
    def ids(self) -> list[int]:
        return self.sequences[0].ids

    @property
    def context(self) -> Context:
        return self.sequences[0].context


class Reference(NamedTuple):
    """A reference is the record's own completion."""

    text: str  # as a model should generate it
    calls: list[ToolCall]
    has_tools: bool = False  # in its prompt


@dataclass(frozen=True)
class PromptWithReference(Prompt):
    reference: str
    reference_calls: list[dict[str, Any]] | None = None  # each with a name and arguments

    @property
    def wanted(self) -> Reference:
        return Reference(
            self.reference, [ToolCall(**call) for call in self.reference_calls or []], bool(self.tools)
        )


def calls_in(message: Message) -> list[dict[str, Any]] | None:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [{"name": function["name"], "arguments": function["arguments"]} for function in functions] or None


@dataclass(frozen=True)
class PromptEncoder(Encoder):
    by_line = True

    preprocessor: ChatPreprocessor
    limit: int
    passed: tuple[str, ...] | None = ()  # the columns that rewards take, or None if they take all
    tools: list[dict[str, Any]] | None = field(default=None, kw_only=True)  # the run's, for every prompt
    may_be_empty: bool = field(default=False, kw_only=True)  # because an environment adds to it

    def encode(self, index: int, record: Record, report: Report) -> Prompt | None:
        return self._encode(index, record, report, *self._read(record))

    def _encode(
        self, index: int, record: Record, report: Report, read: Chat, columns: list[str]
    ) -> Prompt | None:
        if self.tools:
            if read.tools and read.tools != self.tools:
                report.note("have tools of their own, which the run's replace", record)
            if read.messages[-1]["role"] == "assistant":
                raise UsageError("the prompt ends in an assistant's message, which cannot go with tools.")
            read = replace(read, tools=self.tools)
        read = self._with_thinking(read, record, report)
        is_empty = not any(message["content"].strip() for message in read.messages)
        passed = [plain_name(name) for name in record.original if self.passed is None or name in self.passed]
        # A column that only `**kwargs` takes may still be a misspelt one.
        report.note_columns(columns if self.passed is None else [*columns, *passed], record, has_loss=False)
        report.columns += [name for name in passed if name not in report.columns]
        if not (
            chat := self.preprocessor.preprocess(
                read, record, report.blank() if self.may_be_empty and is_empty else report, is_prompt=True
            )
        ):
            return None
        ids = self.preprocessor.renderer.prompt(chat, self.limit)
        if not ids or (is_empty and not self.may_be_empty):
            report.note("were dropped: the prompt is empty", record)
        elif len(ids) > self.limit:
            report.note(f"were dropped: the prompt has over {self.limit} tokens (--cutoff_len)", record)
        else:
            is_text = bool(columns) and not isinstance(record.fields[columns[0]], list | dict)
            sequences, question = [TokenSequence.unlabelled(ids)], self.preprocessor.uninstructed(chat, read)
            return Prompt(
                index,
                sequences,
                chat.messages,
                chat.tools,
                is_text,
                record.original,
                options=chat.options or None,
                uninstructed=None if question == chat else question.messages,
            )
        return None

    def _with_thinking(self, prompt: Chat, record: Record, report: Report) -> Chat:
        """Reasoning in the record's completion turns thinking on, as it does in training."""
        switch, chats = self.preprocessor.renderer.reasoning.switch, [prompt]
        if switch and switch.is_off_by_default:
            with suppress(UsageError):  # from a record that has no completion
                chats.append(read_chat(record.fields)[0])
        return self.preprocessor.with_thinking(chats, record, report)[0]

    def _read(self, record: Record) -> tuple[Chat, list[str]]:
        if self.may_be_empty and not read_context(record.fields):
            return complete_chat([{"role": "user", "content": ""}], record.fields)[0], []
        # `--prompt_column` may name a column of whole chats.
        return read_prompt(record.fields, may_prefill="prompt" not in record.names)


@dataclass(frozen=True)
class QuestionEncoder(PromptEncoder):
    """Keeps each record's last completion as its reference. If that `is_optional`, a record may have none."""

    check: Callable[[Reference], None] | None = None  # refuses one that cannot be graded
    is_optional: bool = False
    asks_for_calls: bool = False  # takes a chat's last completion that calls a tool, if it has one

    def encode(self, index: int, record: Record, report: Report) -> Prompt | None:
        try:
            chat, columns = read_chat(record.fields, is_reference=True)
        except UnknownLayout:
            if not self.is_optional:
                raise
            return super().encode(index, record, report)
        read, prompt_columns = self._read(record)
        if self.asks_for_calls and (
            calling := [
                position
                for position, message in enumerate(chat.messages)
                if position and "tool_calls" in message
            ]
        ):
            read = read.of(chat.messages[: calling[-1]])
        if (prompt_end := len(read.messages)) >= len(chat.messages):
            if not self.is_optional:
                raise UsageError("the last question has no completion to compare with.")
            return super().encode(index, record, report)
        if not (prompt := self._encode(index, record, report, read, [*prompt_columns, *columns])):
            return None
        question = PromptWithReference(
            **vars(prompt),
            reference=self.preprocessor.renderer.reference(chat, prompt_end),
            reference_calls=calls_in(chat.messages[prompt_end]),
        )
        if self.check:
            self.check(question.wanted)
        return question

    def _read(self, record: Record) -> tuple[Chat, list[str]]:
        return (
            super()._read(record) if record.fields.keys() & COMPLETION_COLUMNS else read_prompt(record.fields)
        )


def read_prompt(fields: Mapping[str, Any], may_prefill: bool = False) -> tuple[Chat, list[str]]:
    """Returns the chat before its last completion, and the columns that it was made of.

    As in trl, an assistant's message at the end of a prompt column is a prefill, and stays.
    """
    chat, columns = read_context(fields) or _read_unnamed(fields)
    messages = list(chat.messages)
    keeps_last = (may_prefill and columns[0] in PROMPT_COLUMNS) or messages[-1].get("prefix") is True
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UsageError("there is no prompt before the assistant's messages.")
    return chat if keeps_last and chat.messages[-1]["content"] else chat.of(messages), columns


def _read_unnamed(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    if any(fields.keys() >= set(pair) for pair in PAIR_COLUMNS):
        ranking = read_ranking(fields)
        if not ranking.is_bare:
            return ranking.chats[0], ranking.columns
        chosen, rejected = (chat.messages[-1]["content"] for chat in ranking.chats)
        whole_words = re.sub(r"\s*\S*\Z", "", chosen[: shared_length(chosen, rejected)])
        return Chat([{"role": "user", "content": whole_words}]), ranking.columns
    column = next(iter(fields)) if len(fields) == 1 else "text"
    if column not in fields:
        raise UnknownLayout("no column is known as a prompt.", "Name it with --prompt_column.")
    chat, used = complete_chat(read_turns(fields[column], column, "user"), fields)
    return chat, [column, *used]
