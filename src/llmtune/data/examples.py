"""Defines the examples that stages train on, and stores them as Arrow tables."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import pyarrow


@dataclass(frozen=True)
class TokenSequence:
    """`trained[i]` says that `ids[i]` is a target, predicted from `ids[:i]`. The first token never is."""

    ids: list[int]
    loss_mask: list[bool]

    @classmethod
    def unlabelled(cls, ids: list[int]) -> "TokenSequence":
        return cls(ids, [False] * len(ids))

    @classmethod
    def labelled(cls, ids: list[int], start: int = 1) -> "TokenSequence":
        return cls(ids, [False] * start + [True] * (len(ids) - start))

    @property
    def labels(self) -> list[int]:
        return [token if trained else -100 for token, trained in zip(self.ids, self.loss_mask, strict=True)]

    def cut(self, length: int) -> "TokenSequence":
        return TokenSequence(self.ids[:length], self.loss_mask[:length])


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
        return sum(sum(sequence.loss_mask) for sequence in self.sequences)


def digest(examples: Iterable[Example], earlier: str = "") -> str:
    """Of all that is trained on, going on from the digest of the `earlier` examples."""
    for example in examples:
        content = hashlib.sha256((earlier + json.dumps(example.extras, default=str)).encode())
        for sequence in example.sequences:
            content.update(array("i", sequence.ids).tobytes() + bytes(sequence.loss_mask))
        earlier = content.hexdigest()
    return earlier


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    size = min(len(first), len(second))
    if first[:size] == second[:size]:  # the usual case, at the speed of C
        return size
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return size


SCHEMA = pyarrow.schema(
    {
        "row": pyarrow.int64(),
        "length": pyarrow.int64(),
        "ids": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "extras": pyarrow.large_string(),
    }
)


def to_examples(rows: Sequence[Mapping[str, Any]]) -> list[Example]:
    return [
        Example(row["row"], list(map(TokenSequence, row["ids"], row["trained"])), json.loads(row["extras"]))
        for row in rows
    ]


def to_dataset(examples: Sequence[Example]) -> datasets.Dataset:
    return datasets.Dataset(pyarrow.Table.from_batches([to_batch(examples)]))


def to_batch(examples: Sequence[Example]) -> pyarrow.RecordBatch:
    rows = [
        {
            "row": example.row,
            "length": example.tokens,
            "ids": [sequence.ids for sequence in example.sequences],
            "trained": [sequence.loss_mask for sequence in example.sequences],
            "extras": json.dumps(example.extras, default=str),
        }
        for example in examples
    ]
    return pyarrow.RecordBatch.from_pylist(rows, SCHEMA)
