"""Defines the examples that stages train on, and stores them as Arrow tables."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import datasets
import pyarrow

from llmtune.data.images.ids import end_at_most, has_images
from llmtune.data.images.scratch import without_scratch

Context = tuple[tuple[int, ...], ...]  # the ids of each chunk


@dataclass(frozen=True)
class TokenSequence:
    """`loss_mask[i]` says that `ids[i]` is a target, predicted from `ids[:i]`. The first token never is."""

    ids: list[int]
    loss_mask: list[bool]
    context: Context = ()  # which the model reads apart, and which changes how it reads `ids`

    @classmethod
    def unlabelled(cls, ids: list[int]) -> "TokenSequence":
        return cls(ids, [False] * len(ids))

    @classmethod
    def labelled(cls, ids: list[int], start: int = 1) -> "TokenSequence":
        return cls(ids, [False] * start + [True] * (len(ids) - start))

    @property
    def labels(self) -> list[int]:
        return [token if has_loss else -100 for token, has_loss in zip(self.ids, self.loss_mask, strict=True)]

    def without_loss_on_images(self) -> "TokenSequence":
        pairs = zip(self.ids, self.loss_mask, strict=True)
        return replace(self, loss_mask=[has_loss and token >= 0 for token, has_loss in pairs])

    def cut(self, length: int) -> "TokenSequence":
        length = end_at_most(self.ids, length)
        return TokenSequence(self.ids[:length], self.loss_mask[:length], self.context)


@dataclass(frozen=True)
class Example:
    """An example is one unit of a batch. A subclass adds the fields that its stage needs.

    The fields of an example that an encoder makes must hold JSON values, because it is cached.
    """

    index: int  # of the record that it came from or starts in, counted from 0
    sequences: list[TokenSequence]
    # For each record that starts in it, hashes of that record, its prompt, and it without its system prompt.
    record_keys: Sequence[Sequence[int]] = field(default=(), kw_only=True, compare=False, repr=False)
    is_divisible: ClassVar[bool] = False  # no loss needs the fields that a subclass adds

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def has_images(self) -> bool:
        return any(has_images(sequence.ids) for sequence in self.sequences)

    @property
    def targets(self) -> int:
        return sum(sum(sequence.loss_mask) for sequence in self.sequences)

    @property
    def trained_length(self) -> int:
        """Counts the tokens that it weighs in a mixture: its targets, or all if it has no labels."""
        return self.targets or self.tokens

    def parts(self) -> Sequence["Example"]:
        """Returns the parts that may go into different micro-batches. A loss sees each part whole."""
        if type(self) is Example or self.is_divisible:
            return [Example(self.index, [sequence]) for sequence in self.sequences]
        return [self]

    def for_teacher(self) -> list[TokenSequence]:
        """Returns what a teacher reads in distillation, which has the same targets in the same order."""
        return self.sequences


_KINDS = {"Example": Example}


@dataclass(frozen=True)
class Comparison(Example):
    """A comparison holds each distinct completion of a preference record once."""

    pairs: list[list[int]]  # the indices of a chosen and a rejected sequence


def _further_fields(example: Example, only_compared: bool = False) -> str:
    """Leaves out a field at its default, so that adding a field to a class changes no digest."""
    values = {
        spec.name: value
        for spec in fields(example)[2:]
        if (value := getattr(example, spec.name)) != spec.default and (spec.compare or not only_compared)
    }
    return json.dumps(values, default=as_json_text)


def as_json_text(value: Any) -> str:
    """An image in a record's columns is named by its kind alone, because it is kept elsewhere."""
    return type(value).__name__ if isinstance(value, bytes) or hasattr(value, "getexif") else str(value)


def digest(examples: Iterable[Example], earlier: str = "") -> str:
    """Hashes all that is trained on, continuing from the digest of the `earlier` examples."""
    for example in examples:
        compared = without_scratch(_further_fields(example, only_compared=True))
        content = hashlib.sha256((earlier + compared).encode())
        for sequence in example.sequences:
            ids = array("q" if has_images(sequence.ids) else "i", sequence.ids)
            content.update(ids.tobytes() + bytes(sequence.loss_mask))
            content.update(str(sequence.context or "").encode())
        earlier = content.hexdigest()
    return earlier


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix."""
    size = min(len(first), len(second))
    if first[:size] == second[:size]:  # the usual case, at the speed of C
        return size
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return size


SCHEMA = pyarrow.schema(
    {
        "kind": pyarrow.string(),
        "index": pyarrow.int64(),
        "length": pyarrow.int64(),
        "trained_length": pyarrow.int64(),
        "ids": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "loss_mask": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "context": pyarrow.list_(pyarrow.list_(pyarrow.int32())),  # an example's sequences have the same one
        "fields": pyarrow.large_string(),
        "image_ids": pyarrow.list_(pyarrow.int64()),  # too wide for `ids`, which has their indices instead
    }
)


def to_row(example: Example) -> dict[str, Any]:
    ids, wide = [sequence.ids for sequence in example.sequences], dict[int, int]()
    if example.has_images:
        ids = [
            [wide.setdefault(token, ~len(wide)) if token < 0 else token for token in tokens] for tokens in ids
        ]
    return {
        "kind": type(example).__name__,
        "index": example.index,
        "length": example.tokens,
        "trained_length": example.trained_length,
        "ids": ids,
        "loss_mask": [sequence.loss_mask for sequence in example.sequences],
        "context": example.sequences[0].context,
        "fields": _further_fields(example),
        "image_ids": list(wide),
    }


def from_row(row: Mapping[str, Any]) -> Example:
    ids = row["ids"]
    if wide := row["image_ids"]:
        ids = [[wide[~token] if token < 0 else token for token in tokens] for tokens in ids]
    context = tuple(map(tuple, row["context"]))
    sequences = [TokenSequence(*pair, context) for pair in zip(ids, row["loss_mask"], strict=True)]
    return _KINDS[row["kind"]](row["index"], sequences, **json.loads(row["fields"]))


def to_examples(rows: Iterable[Mapping[str, Any]]) -> list[Example]:
    return list(map(from_row, rows))


def to_batch(examples: Sequence[Example]) -> pyarrow.RecordBatch:
    return pyarrow.RecordBatch.from_pylist(list(map(to_row, examples)), SCHEMA)


def to_dataset(examples: Sequence[Example]) -> datasets.Dataset:
    return datasets.Dataset(pyarrow.Table.from_batches([to_batch(examples)]))
