"""Takes each record's context out of its chat, for a model that reads contexts apart."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.core import limits
from llmtune.data.chat.tokenizing import encode, opening_ids
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Context, Example, TokenSequence
from llmtune.data.formats.layouts import CHAT_COLUMNS, PROMPT_COLUMNS
from llmtune.data.formats.values import as_text_or_json
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError, first_line

MOST_CHUNKS = 64  # every chunk adds to the adapter's rank


@dataclass(frozen=True)
class ContextReader:
    tokenizer: PreTrainedTokenizerBase
    chunk_len: int

    @property
    def settings(self) -> int:
        return self.chunk_len

    def chunks(self, text: str) -> Context:
        """Tokenizes a context into chunks of about equal length, each of which opens as a text does."""
        opening = opening_ids(self.tokenizer)
        limit = MOST_CHUNKS * (self.chunk_len - len(opening))
        ids = encode(self.tokenizer, text, limit)
        if not text.strip():
            raise UsageError("the context is empty, and a hypernetwork makes its adapter from that.")
        if (count := math.ceil(len(ids) / (self.chunk_len - len(opening)))) > MOST_CHUNKS:
            raise UsageError(
                f"the context has over {limit:,} tokens, which is more than {MOST_CHUNKS} chunks of "
                f"--hypernet_chunk_len {self.chunk_len}."
            )
        size = math.ceil(len(ids) / count)
        return tuple((*opening, *ids[start : start + size]) for start in range(0, len(ids), size))

    def read_file(self, name: str) -> Context:
        try:
            with Path(name).open(encoding="utf-8-sig") as file:
                return self.chunks(file.read(limits.MOST_CHARACTERS))
        except (OSError, UnicodeError, UsageError) as error:
            raise UsageError(f"--context {name}: {first_line(error)}") from None


@dataclass(frozen=True)
class ReadByTeacher(Example):
    """It also has each of its sequences with the context in the chat, as ids and a loss mask."""

    is_divisible = True

    with_context: list[list[Any]]

    def for_teacher(self) -> list[TokenSequence]:
        return [TokenSequence(*row) for row in self.with_context]


@dataclass(frozen=True)
class ContextEncoder(Encoder):
    """Has another encoder make the example without the context, which then goes beside its sequences."""

    encoder: Encoder
    reader: ContextReader
    for_teacher: bool = False

    @property
    def by_line(self) -> bool:  # type: ignore[override]
        return self.encoder.by_line

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**super().settings, "kind": type(self.encoder).__name__}

    def encode(self, index: int, record: Record, report: Report) -> Example | None:
        fields = record.fields
        # Alpaca's `input` is a context too, unless it is the prompt itself.
        names = ("context", "input") if fields.keys() & {*PROMPT_COLUMNS, *CHAT_COLUMNS} else ("context",)
        if not (
            name := next((column for column in names if fields.get(column) not in (None, "", [], {})), None)
        ):
            raise UsageError(
                "there is no context, which a hypernetwork needs. Name its column with --context_column."
            )
        context = self.reader.chunks(as_text_or_json(fields[name], name))
        rest = replace(record, fields={key: fields[key] for key in fields if key != name}, read_apart=(name,))
        if not (example := self.encoder.encode(index, rest, report)):
            return None
        sequences = [replace(sequence, context=context) for sequence in example.sequences]
        if fields.keys() & CHAT_COLUMNS:
            if self.for_teacher:
                raise UsageError(
                    "a list of messages has no place for the teacher's context. Give a prompt column."
                )
            report.note(
                "have a list of messages, so a model without a hypernetwork would not get their context",
                record,
            )
        if not self.for_teacher:
            return replace(example, sequences=sequences)
        with_context = self.encoder.encode(index, record, notes := report.blank())
        is_cut = any("had their prompt cut" in note for note in notes.notes)
        if (
            not with_context
            or is_cut
            or list(map(_targets, with_context.sequences)) != list(map(_targets, sequences))
        ):
            report.note("were dropped: with its context, the teacher's chat is too long", record)
            return None
        return ReadByTeacher(
            index, sequences, [[sequence.ids, sequence.loss_mask] for sequence in with_context.for_teacher()]
        )


def _targets(sequence: TokenSequence) -> list[int]:
    return [label for label in sequence.labels if label >= 0]
