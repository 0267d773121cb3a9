"""Encodes documents, and joins them into blocks for pretraining."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.data.chat.tokenizing import encode, encode_continuation, opening_ids
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.formats.layouts import UnknownLayout
from llmtune.data.formats.media import refuse_media
from llmtune.data.formats.messages import read_messages
from llmtune.data.formats.values import as_text
from llmtune.data.readers.records import Record
from llmtune.data.readers.text_files import in_pieces
from llmtune.data.report import Report


@dataclass(frozen=True)
class DocumentEncoder(Encoder):
    tokenizer: PreTrainedTokenizerBase
    block_length: int
    add_eos_token: bool

    @property
    def settings(self) -> dict[str, Any]:
        split = self.tokenizer.split_special_tokens
        return {
            "block_length": self.block_length,
            "eos": self.add_eos_token,
            "split": split,
        }

    @cached_property
    def _opening(self) -> list[int]:
        return opening_ids(self.tokenizer)

    def encode(self, index: int, record: Record, report: Report) -> Example | None:
        """Tokenizes the whole document, which `arrange` later cuts into blocks."""
        if not (text := _text(record, report)):
            report.note("were dropped: they have no text", record)
            return None
        ids: list[int] = []
        for piece in in_pieces([text]):
            ids += (encode_continuation if ids or not record.opens else encode)(self.tokenizer, piece)
        if record.opens and ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        if self.add_eos_token and record.closes and ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        return Example(index, [TokenSequence(ids, [])])

    def arrange(self, examples: Iterator[Example]) -> Iterator[Example]:
        length = self.block_length
        ids: list[int] = []
        indices: list[int] = []
        keys: deque[tuple[int, Sequence[Sequence[int]]]] = deque()  # of the documents that no block has begun

        def block(start: int, end: int | None = None) -> Example:
            last, record_keys = indices[start:end][-1], list[Sequence[int]]()
            while keys and keys[0][0] <= last:
                record_keys += keys.popleft()[1]
            return Example(indices[start], [TokenSequence.labelled(ids[start:end])], record_keys=record_keys)

        for document in examples:
            keys.append((document.index, document.record_keys))
            ids += document.sequences[0].ids
            indices += [document.index] * document.tokens
            # Two tokens stay behind, because a last block of one would have nothing to predict.
            ready = max(len(ids) - 2, 0) // length * length
            for start in range(0, ready, length):
                yield block(start, start + length)
            del ids[:ready], indices[:ready]
        if len(ids) > length:
            yield block(0, max(length - 1, 2))
            ids, indices = ids[-2:], indices[-2:]
        if len(ids) > 1:
            yield block(0)


def _text(record: Record, report: Report) -> str:
    refuse_media(record.fields)
    if record.names.get("text", "text") not in record.columns:
        raise UnknownLayout("no column is known to hold a document.", "Name it with --text_column.")
    report.note_columns(["text"], record)
    if isinstance(text := record.fields.get("text"), list) and len(text) == 1:  # ms-swift's layout
        return read_messages(text, "text")[0]["content"]
    return as_text(record.fields.get("text", ""), record.names.get("text", "text"))
