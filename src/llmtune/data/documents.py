"""Documents, joined into blocks for pretraining."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.data.files import Record
from llmtune.data.messages import as_text
from llmtune.data.report import Report
from llmtune.data.sequences import Encoder, Example, TokenSequence, blaming
from llmtune.data.tokens import encode, encode_continuation, opening_ids
from llmtune.errors import UsageError

# A tokenizer needs about a hundred times a text's size in memory, so a long document goes in pieces.
PIECE_CHARACTERS = 200_000
_LINE_START = re.compile(r"(?<=\S\n)(?=\w)")


@dataclass(frozen=True)
class DocumentEncoder(Encoder):
    tokenizer: PreTrainedTokenizerBase
    block_length: int
    column: str | None
    add_eos_token: bool

    @property
    def settings(self) -> dict[str, Any]:
        split = self.tokenizer.split_special_tokens
        return {
            "block_length": self.block_length,
            "column": self.column,
            "eos": self.add_eos_token,
            "split": split,
        }

    def encode(self, records: Iterable[Record], report: Report) -> Iterator[Example]:
        length = self.block_length
        ids: list[int] = []
        rows: list[int] = []
        for row, piece in self._pieces(records, report):
            ids += piece
            rows += [row] * len(piece)
            # Two tokens stay behind, because a last block of one would have nothing to predict.
            ready = max(len(ids) - 2, 0) // length * length
            for start in range(0, ready, length):
                yield _block(rows[start], ids[start : start + length])
            del ids[:ready], rows[:ready]
        if len(ids) > length:
            yield _block(rows[0], ids[: max(length - 1, 2)])
            ids, rows = ids[-2:], rows[-2:]
        if len(ids) > 1:
            yield _block(rows[0], ids)

    def _pieces(self, records: Iterable[Record], report: Report) -> Iterator[tuple[int, list[int]]]:
        opening, eos = opening_ids(self.tokenizer), self.tokenizer.eos_token_id
        for row, record in enumerate(records):
            text = self._text(record, report)
            if not text:
                report.note("were dropped: they have no text", record)
                continue
            for place, piece in enumerate(_split_at_lines(text)):
                if place or not record.opens:
                    yield row, (ids := encode_continuation(self.tokenizer, piece))
                else:
                    ids = encode(self.tokenizer, piece)
                    yield row, ids if ids[: len(opening)] == opening else opening + ids
            if self.add_eos_token and record.closes and ids[-1:] != [eos]:
                yield row, [eos]

    def _text(self, record: Record, report: Report) -> str:
        fields = record.fields
        column = self.column or (next(iter(fields)) if len(fields) == 1 and not report.columns else None)
        column = (column or next(iter(report.columns), "text")).strip().lower()
        with blaming(record):
            if column not in fields:
                raise UsageError(
                    f"there is no column {column!r}, only {', '.join(fields) or '(none)'}. "
                    "Name the one that holds the documents with --text_column."
                )
            report.note_columns([column], record)
            return as_text(fields[column], column)


def _split_at_lines(text: str) -> Iterator[str]:
    start = 0
    while boundary := _LINE_START.search(text, start + PIECE_CHARACTERS):
        yield text[start : boundary.start()]
        start = boundary.start()
    yield text[start:]


def _block(row: int, ids: list[int]) -> Example:
    return Example(row, [TokenSequence(ids, [False] + [True] * (len(ids) - 1))])
