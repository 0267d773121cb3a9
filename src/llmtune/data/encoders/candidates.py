"""Encodes records for a reward model to score: a completion, a bare text, a pair or a ranked list."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Comparison, Example, TokenSequence
from llmtune.data.formats.layouts import Chat, read_chat, read_context
from llmtune.data.formats.media import refuse_media
from llmtune.data.formats.preferences import has_pair, has_ranking, read_ranking
from llmtune.data.formats.values import as_text
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError


@dataclass(frozen=True)
class RankedCandidates(Comparison):
    is_list: bool  # the record is a ranked list, rather than a pair


@dataclass(frozen=True)
class CandidateEncoder(Encoder):
    """Makes an example that has a sequence for each completion of the record."""

    by_line = True

    tokenize: Callable[[Chat, Record, Report], list[int]]
    only_pairs: bool
    preprocessor: ChatPreprocessor | None  # if the model has a template

    def encode(self, index: int, record: Record, report: Report) -> Example | None:
        def sequences(chats: list[Chat], columns: list[str]) -> list[TokenSequence]:
            report.note_columns(columns, record)
            chats = self.preprocessor.with_thinking(chats, record, report) if self.preprocessor else chats
            return [TokenSequence.unlabelled(self.tokenize(chat, record, report)) for chat in chats]

        if not (self.only_pairs or has_ranking(record.fields)):
            chat, columns = _read_completed(record.fields)
            return Example(index, sequences([chat], columns))
        ranking = read_ranking(record.fields)
        pairs = [[a, b] for a, b in ranking.pairs if ranking.chats[a] != ranking.chats[b]]
        if self.only_pairs and not pairs:
            report.note("were dropped: their completions are identical, or have one score", record)
            return None
        is_list = not has_pair(record.fields)
        return RankedCandidates(index, sequences(ranking.chats, ranking.columns), pairs, is_list)


def _read_completed(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    if "text" in fields and not read_context(fields):
        refuse_media(fields)
        text = {"role": "assistant", "content": as_text(fields["text"], "text")}
        return Chat([{"role": "user", "content": ""}, text]), ["text"]  # as rm reads a pair of bare texts
    chat, columns = read_chat(fields)
    if chat.messages[-1]["role"] != "assistant":
        raise UsageError("the chat does not end with a completion, so there is nothing to score.")
    return chat, columns
