"""Encodes prompts for a model to complete, from any chat or preference record, or from bare text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llmtune.data.chat.shaping import Shaper
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example, TokenSequence, shared_length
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


@dataclass(frozen=True)
class Prompt(Example):
    """A prompt has one sequence, which ends where the completion begins, and all that a reward is given."""

    messages: list[Message]  # an assistant's at the end is a prefill, which the completion continues
    tools: list[dict[str, Any]] | None
    is_text: bool  # the record has a string, rather than messages
    columns: dict[str, Any]  # the whole record
    options: dict[str, Any] | None = field(default=None, kw_only=True)  # the record's own, for the template

    @property
    def ids(self) -> list[int]:
        return self.sequences[0].ids


@dataclass(frozen=True)
class PromptWithReference(Prompt):
    reference: str  # the record's own completion


@dataclass(frozen=True)
class PromptEncoder(Encoder):
    by_line = True

    shaper: Shaper
    limit: int
    passed: tuple[str, ...] | None = ()  # the columns that rewards take, or None if they take all

    def encode(self, index: int, record: Record, report: Report) -> Prompt | None:
        read, columns = self._read(record)
        passed = [plain_name(name) for name in record.original if self.passed is None or name in self.passed]
        # A column that only `**kwargs` takes may still be a misspelt one.
        report.note_columns(columns if self.passed is None else [*columns, *passed], record, has_loss=False)
        report.columns += [name for name in passed if name not in report.columns]
        if not (chat := self.shaper.shape(read, record, report, is_prompt=True)):
            return None
        renderer, is_prefilled = self.shaper.renderer, chat.messages[-1]["role"] == "assistant"
        ids = renderer.continued(chat) if is_prefilled else renderer.ids(chat, add_generation_prompt=True)
        if not ids or not any(message["content"].strip() for message in read.messages):
            report.note("were dropped: the prompt is empty", record)
        elif len(ids) > self.limit:
            report.note(f"were dropped: the prompt has over {self.limit} tokens (--cutoff_len)", record)
        else:
            is_text = not isinstance(record.fields[columns[0]], list | dict)
            sequences = [TokenSequence.unlabelled(ids)]
            return Prompt(
                index,
                sequences,
                chat.messages,
                chat.tools,
                is_text,
                record.original,
                options=chat.options or None,
            )
        return None

    def _read(self, record: Record) -> tuple[Chat, list[str]]:
        # `--prompt_column` may name a column of whole chats.
        return read_prompt(record.fields, may_prefill="prompt" not in record.names)


@dataclass(frozen=True)
class QuestionEncoder(PromptEncoder):
    def encode(self, index: int, record: Record, report: Report) -> Prompt | None:
        whole, columns = read_chat(record.fields)
        asked = len(self._read(record)[0].messages)
        if asked >= len(whole.messages):
            raise UsageError("the last question has no completion to compare with.")
        report.note_columns(columns, record, has_loss=False)
        if not (prompt := super().encode(index, record, report)):
            return None
        return PromptWithReference(**vars(prompt), reference=self.shaper.renderer.reference(whole, asked))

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
