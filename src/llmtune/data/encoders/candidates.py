"""Rows for a reward model to score: an answer, a bare text, a pair or a ranked list."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.formats.layouts import Chat, read_chat, read_context, refuse_media
from llmtune.data.formats.messages import as_text
from llmtune.data.formats.preferences import has_pair, has_ranking, read_ranking
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError


@dataclass(frozen=True)
class CandidateEncoder(Encoder):
    """An example has a sequence for each answer. Its extras are `pairs` and `is_list`, if it ranks them."""

    by_line = True

    tokenize: Callable[[Chat, Record, Report], list[int]]
    only_pairs: bool

    def encode(self, row: int, record: Record, report: Report) -> Example | None:
        extras: dict[str, Any] = {}
        if self.only_pairs or has_ranking(record.fields):
            ranking = read_ranking(record.fields)
            chats, columns = ranking.chats, ranking.columns
            different = [(a, b) for a, b in ranking.pairs if chats[a] != chats[b]]
            extras = {"pairs": different, "is_list": not has_pair(record.fields)}
            if self.only_pairs and not different:
                report.note("were dropped: their answers are identical, or have one score", record)
                return None
        else:
            chat, columns = _read_answered(record.fields)
            chats = [chat]
        report.note_columns(columns, record)
        return Example(
            row, [TokenSequence.unlabelled(self.tokenize(chat, record, report)) for chat in chats], extras
        )


def _read_answered(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    if "text" in fields and not read_context(fields):
        refuse_media(fields)
        text = {"role": "assistant", "content": as_text(fields["text"], "text")}
        return Chat([{"role": "user", "content": ""}, text]), ["text"]  # as rm reads a pair of bare texts
    chat, columns = read_chat(fields)
    if chat.messages[-1]["role"] != "assistant":
        raise UsageError("the chat does not end with an answer, so there is nothing to score.")
    return chat, columns
