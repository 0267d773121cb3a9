"""Prompts for a model to answer, taken from any chat or preference row, or from bare text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmtune.data.chat.shaping import Shaper
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example, TokenSequence, shared_length
from llmtune.data.formats.layouts import Chat, complete_chat, read_chat, read_context, read_turns
from llmtune.data.formats.preferences import read_ranking
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError


@dataclass(frozen=True)
class PromptEncoder(Encoder):
    """An example's extras are what rewards need: `messages`, `tools`, `is_text` and the row's `columns`."""

    by_line = True

    shaper: Shaper
    limit: int

    def encode(self, row: int, record: Record, report: Report) -> Example | None:
        read, columns = read_prompt(record.fields)
        report.note_columns(columns, record)
        if not (chat := self.shaper.shape(read, record, report, is_prompt=True)):
            return None
        ids = self.shaper.renderer.ids(chat, open_answer=True)
        if not ids or not any(message["content"].strip() for message in read.messages):
            report.note("were dropped: the prompt is empty", record)
        elif len(ids) > self.limit:
            report.note(f"were dropped: the prompt has over {self.limit} tokens (--cutoff_len)", record)
        else:
            is_text = not isinstance(record.fields[columns[0]], list | dict)
            extras = {**vars(chat), "is_text": is_text, "columns": record.original}
            return Example(row, [TokenSequence.unlabelled(ids)], extras)
        return None


@dataclass(frozen=True)
class QuestionEncoder(PromptEncoder):
    """Its examples also have the `reference`: the answer that the row gives to the prompt."""

    def encode(self, row: int, record: Record, report: Report) -> Example | None:
        whole, columns = read_chat(record.fields)
        asked = len(read_prompt(record.fields)[0].messages)
        if asked >= len(whole.messages):
            raise UsageError("the last question has no answer to compare with.")
        report.note_columns(columns, record)
        if example := super().encode(row, record, report):
            example.extras["reference"] = self.shaper.renderer.reference(whole, asked)
        return example


def read_prompt(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """The chat up to its last answer, and the columns that it was made of."""
    chat, columns = read_context(fields) or _read_unnamed(fields)
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UsageError("there is no prompt before the assistant's messages.")
    return Chat(messages, chat.tools), columns


def _read_unnamed(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    if "chosen" in fields and "rejected" in fields:
        ranking = read_ranking(fields)
        if not ranking.is_bare:
            return ranking.chats[0], ranking.columns
        chosen, rejected = (chat.messages[-1]["content"] for chat in ranking.chats)
        whole_words = re.sub(r"\s*\S*\Z", "", chosen[: shared_length(chosen, rejected)])
        return Chat([{"role": "user", "content": whole_words}]), ranking.columns
    column = next(iter(fields)) if len(fields) == 1 else "text"
    if column not in fields:
        raise UsageError(
            f"none of the columns {', '.join(fields) or '(none)'} is known as a prompt. "
            "Name it with --prompt_column."
        )
    chat, used = complete_chat(read_turns(fields[column], column, "user"), fields)
    return chat, [column, *used]
