"""This module defines a record as it was read."""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from llmtune.core import limits
from llmtune.errors import UsageError

TOO_LONG, TOO_DEEP = f"the record {limits.TOO_LONG}", f"the record {limits.TOO_DEEP}"


@dataclass(frozen=True)
class Record:
    where: str  # such as "chats.jsonl, line 7"
    fields: dict[str, Any]  # under lower-case names, without nulls
    original: dict[str, Any]
    names: dict[str, str] = field(default_factory=dict)  # the column that a renamed field came from
    built_from: dict[str, list[str]] = field(default_factory=dict)  # the columns of a built field
    absent: tuple[str, ...] = ()  # the columns that were named, and that it lacks
    problem: str | None = None  # why it could not be read
    remark: str | None = None  # completes "1 of 10 records ..."
    opens: bool = True  # false for all but the first piece of a text file
    closes: bool = True
    is_counted: bool = True  # the pieces of a text file count as one record, unless they are streamed
    is_document: bool = False  # rather than a chat
    read_apart: tuple[str, ...] = ()  # the fields that were taken out of it, to be read elsewhere
    folder: Path = Path()  # at which the paths of its images start

    @property
    def columns(self) -> list[str]:
        return [plain_name(name) for name in self.original]

    def remarking(self, remark: str) -> "Record":
        return replace(self, remark=", and ".join(filter(None, (self.remark, remark))))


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
    if excess := limits.excess(original):
        return bad_record(where, f"the record {excess}")
    present = {name: value for name, value in original.items() if not _is_missing(value)}
    fields = {plain_name(name): value for name, value in present.items()}
    if len(fields) < len(present):
        names = ", ".join(map(str, original))
        return bad_record(where, f"two fields differ only in case or spaces: {names}.")
    return Record(where, fields, original, remark=remark)


def from_arrow(where: str, fields: dict[str, Any]) -> Record:
    """Nested nulls are removed, because Arrow fills each object with the keys of other records."""
    return make_record(where, {name: _without_nulls(value) for name, value in fields.items()})


def numbered(records: Iterable[Record]) -> Iterator[tuple[int, Record]]:
    """Gives each record its index, which the pieces of a text file share."""
    index = -1
    for record in records:
        yield (index := index + record.is_counted), record


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """Yields a file's lines from its start, and refuses an endless one without reading all of it."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(limits.MOST_CHARACTERS + 1), ""), 1):
        if len(line) > limits.MOST_CHARACTERS:
            raise UsageError(f"{name}, line {number}: {TOO_LONG}")
        yield line


def parse_field(text: str, field: str) -> Any:
    """Tables and APIs store nested values as text: as JSON, or in Python's notation, as pandas does."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except ValueError as error:
        try:
            # A NumPy array puts a line break where a list has a comma. No quoted text holds a raw one.
            value = json.loads(json.dumps(ast.literal_eval(re.sub(r"(?<=})\n +(?={)", ", ", text.strip()))))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise UsageError(f"the field {field!r} is not valid JSON ({error}).") from None
    if excess := limits.excess(value):
        raise UsageError(f"the record {excess}")
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def _number(text: str) -> Number:
    number = Number(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(parsed := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in parsed if keys.count(key) > 1)!r} is given twice")
    return parsed


DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)
