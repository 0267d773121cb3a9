"""Rows from JSON: one on each line, or an array, which is read a row at a time too."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from llmtune.data.readers.records import (
    DECODER,
    MOST_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    Record,
    bad_record,
    make_record,
)
from llmtune.errors import UsageError

_BLOCK = 2**16
_SPACE = re.compile(r"\s*")


def read_json(file: TextIO, name: str) -> Iterator[Record]:
    """The content decides, because extensions often lie."""
    opening = file.read(_BLOCK).lstrip()
    file.seek(0)
    first_line = opening.partition("\n")[0].rstrip()
    is_indented = (
        first_line.endswith(("{", "[", ",")) and opening[len(first_line) :].lstrip()[:2] != opening[:2]
    )
    return _Values(file, name).records() if opening.startswith("[") or is_indented else _lines(file, name)


def _lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS), ""), 1):
        where = f"{name}, line {number}"
        if len(line) == MOST_CHARACTERS:
            yield bad_record(where, TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(MOST_CHARACTERS)
        elif text := line.lstrip("\ufeff").rstrip():  # joined files each keep their byte-order mark
            try:
                record = make_record(where, DECODER.decode(text))
            except json.JSONDecodeError as error:
                record = bad_record(f"{where}, column {error.colno}", f"not valid JSON ({error.msg}).")
            except (ValueError, RecursionError) as error:
                record = bad_record(where, _explain(error))
            yield record


def _explain(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})."


class _Values:
    """Arrays or objects, one after another. A syntax error cannot be skipped: it hides the rows' ends."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._place, self._line, self._rows = "", 0, 1, 0

    def records(self) -> Iterator[Record]:
        while self._peek():
            if not self._take("["):
                yield self._record()
                self._take(",")
                continue
            while not self._take("]"):
                yield self._record()
                if not self._take(",") and self._peek() != "]":
                    raise UsageError(
                        f"{self._name}, line {self._line}: not valid JSON (a , or ] must follow a row)."
                    )

    def _peek(self) -> str:
        while True:
            self._move_to(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _take(self, character: str) -> bool:
        if is_next := self._peek() == character:
            self._place += 1
        return is_next

    def _record(self) -> Record:
        self._peek()
        self._rows += 1
        where = f"{self._name}, line {self._line}, row {self._rows}"
        return make_record(where, self._value(where))

    def _value(self, where: str) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._place > MOST_CHARACTERS:
                    raise UsageError(f"{where}: {TOO_LONG}") from None
                line = self._line + self._text.count("\n", self._place, error.pos)
                if not (may_go_on and self._read_more()):
                    raise UsageError(f"{self._name}, line {line}: not valid JSON ({error.msg}).") from None
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{where}: {_explain(error)}") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        rest = self._text[self._place :]
        more = self._file.read(max(len(rest), _BLOCK))  # doubling keeps a long row's parsing linear
        self._text, self._place = rest + more, 0
        return bool(more)
