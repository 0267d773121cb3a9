"""What every stage makes of its rows: examples of token sequences with marked targets."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TokenSequence:
    """`trained[i]` says that `ids[i]` is a target, predicted from `ids[:i]`. The first token never is."""

    ids: list[int]
    trained: list[bool]

    @classmethod
    def unlabelled(cls, ids: list[int]) -> "TokenSequence":
        return cls(ids, [False] * len(ids))

    @classmethod
    def labelled(cls, ids: list[int], start: int = 1) -> "TokenSequence":
        return cls(ids, [False] * start + [True] * (len(ids) - start))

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


def digest(examples: Iterable[Example], earlier: str = "") -> str:
    """Of all that is trained on, going on from the digest of the `earlier` examples."""
    for example in examples:
        content = hashlib.sha256((earlier + json.dumps(example.extras, default=str)).encode())
        for sequence in example.sequences:
            content.update(array("i", sequence.ids).tobytes() + bytes(sequence.trained))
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
