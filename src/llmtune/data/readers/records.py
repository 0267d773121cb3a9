"""This module defines a record as it was read, and the limits on its size."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llmtune.errors import UsageError

MOST_CHARACTERS = 16 * 2**20  # in a record; a tokenizer needs about a hundred times that in memory
MOST_DEPTH = 100
TOO_LONG = f"the record has more than {MOST_CHARACTERS:,} characters, which is the limit."
TOO_DEEP = f"the record nests lists and objects more than {MOST_DEPTH} deep, which is the limit."


@dataclass(frozen=True)
class Record:
    where: str  # such as "chats.jsonl, line 7"
    fields: dict[str, Any]  # under lower-case names, without nulls
    original: dict[str, Any]
    names: dict[str, str] = field(default_factory=dict)  # the column that a renamed field came from
    problem: str | None = None  # why it could not be read
    remark: str | None = None  # completes "1 of 10 records ..."
    opens: bool = True  # false for all but the first piece of a streamed text file
    closes: bool = True

    @property
    def columns(self) -> list[str]:
        return [plain_name(name) for name in self.original]


class Number(float):
    """A JSON number keeps its spelling, because the completion 1.50 is not 1.5."""

    text: str


def plain_name(name: object) -> str:
    return str(name).strip().lower()


def bad_record(where: str, problem: str) -> Record:
    return Record(where, {}, {}, problem=problem)


def make_record(where: str, original: Any, remark: str | None = None) -> Record:
    if not isinstance(original, dict):
        kind = type(original).__name__
        return bad_record(where, f"a record must be an object with named fields, not {kind}.")
    if problem := _beyond_limits(original):
        return bad_record(where, problem)
    given = {name: value for name, value in original.items() if not _is_missing(value)}
    fields = {plain_name(name): value for name, value in given.items()}
    if len(fields) < len(given):
        names = ", ".join(map(str, original))
        return bad_record(where, f"two fields differ only in case or spaces: {names}.")
    return Record(where, fields, original, remark=remark)


def from_arrow(where: str, fields: dict[str, Any]) -> Record:
    """Nested nulls are removed, because Arrow fills each object with the keys of other records."""
    return make_record(where, {name: _without_nulls(value) for name, value in fields.items()})


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def parse_field(text: str, field: str) -> Any:
    """Tables and APIs store nested JSON as text, which is parsed under the same limits as a record."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except ValueError as error:
        raise UsageError(f"the field {field!r} is not valid JSON ({error}).") from None
    if problem := _beyond_limits(value):
        raise UsageError(problem)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def _beyond_limits(root: Any) -> str | None:
    level, size = [root], 0
    for _ in range(MOST_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
        if size + len(below) > MOST_CHARACTERS:
            return TOO_LONG
        if not (level := below):
            return None
    return TOO_DEEP


def _number(text: str) -> Number:
    number = Number(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in made if keys.count(key) > 1)!r} is given twice")
    return made


DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)
