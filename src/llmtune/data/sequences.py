"""What every stage makes of its rows: examples of token sequences with marked targets."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from llmtune.data.files import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError


@dataclass(frozen=True)
class TokenSequence:
    """`trained[i]` says that `ids[i]` is a target, predicted from `ids[:i]`. The first token never is."""

    ids: list[int]
    trained: list[bool]

    @classmethod
    def unlabelled(cls, ids: list[int]) -> "TokenSequence":
        return cls(ids, [False] * len(ids))

    @property
    def labels(self) -> list[int]:
        return [token if trained else -100 for token, trained in zip(self.ids, self.trained, strict=True)]

    def cut(self, length: int) -> "TokenSequence":
        return TokenSequence(self.ids[:length], self.trained[:length])


@dataclass(frozen=True)
class Example:
    """One unit of a batch. `row` is the data row that it came from, or starts in, counted from 0."""

    row: int
    sequences: list[TokenSequence]
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else the stage needs, as JSON

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def targets(self) -> int:
        return sum(sum(sequence.trained) for sequence in self.sequences)


class Encoder(Protocol):
    """How a stage's rows become examples."""

    by_line: ClassVar[bool] = False  # whether each line of a text file is a row

    @property
    def settings(self) -> Mapping[str, Any]:
        """Everything that decides the examples, apart from the rows and the tokenizer. It keys the cache."""

    def encode(self, records: Iterable[Record], report: Report) -> Iterator[Example]:
        """Whatever is cut, dropped or changed on the way is noted in `report`."""


def counted(encoder: Encoder, records: Iterable[Record], report: Report) -> Iterator[Example]:
    """The records' examples, with both counted in the report."""

    def counted_records() -> Iterator[Record]:
        for record in records:
            report.rows += 1
            yield record

    for example in encoder.encode(counted_records(), report):
        report.examples += 1
        report.tokens += example.tokens
        report.targets += example.targets
        report.longest = max(report.longest, *(len(sequence.ids) for sequence in example.sequences))
        yield example


def digest(examples: Iterable[Example], earlier: str = "") -> str:
    """Of all that is trained on, going on from the digest of the `earlier` examples."""
    for example in examples:
        content = hashlib.sha256((earlier + json.dumps(example.extras, default=str)).encode())
        for sequence in example.sequences:
            content.update(array("i", sequence.ids).tobytes() + bytes(sequence.trained))
        earlier = content.hexdigest()
    return earlier


@contextmanager
def blaming(record: Record) -> Iterator[None]:
    """Puts the file and line in front of an error about a row."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{record.where}: {error}") from None


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
