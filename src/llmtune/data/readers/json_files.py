"""This module reads JSON Lines, JSON arrays and indented objects, one record at a time.

The standard library parses every record, because streaming parsers change the data: ijson refuses NaN and
respells 1e-07, and json-stream turns 1.50 into 1.5.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from llmtune.core.limits import MOST_CHARACTERS
from llmtune.data.readers.records import DECODER, TOO_DEEP, TOO_LONG, Record, bad_record, make_record
from llmtune.errors import UsageError

_BLOCK = 2**16
_MOST_SKIPPED = 8  # a line of this many times the limit may never end
_SPACE = re.compile(r"\s+")
_PUNCTUATION = {  # for each state between records, the marks that may come next and the states they lead to
    "top level": {"[": "before item", ",": "top level"},
    "before item": {"]": "top level"},
    "after item": {",": "before item", "]": "top level"},
}


def read_json(file: TextIO, name: str) -> Iterator[Record]:
    """The content tells JSON Lines from other JSON, because the extensions are often mixed up."""
    opening = file.read(_BLOCK).lstrip()
    file.seek(0)
    first_line, _, rest = opening.partition("\n")
    # If the second line starts like the first, the first may be a broken record of JSON Lines.
    is_indented = first_line.rstrip().endswith(("{", "[", ",")) and (
        rest.lstrip()[:2] != opening[:2] or _starts_with_value(opening)
    )
    read = _read_values if opening.startswith("[") or is_indented else _read_lines
    for record in read(file, name):
        yield from _split_data_frame(record)


def _starts_with_value(text: str) -> bool:
    try:
        DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _read_lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS), ""), 1):
        where = f"{name}, line {number}"
        if len(line) == MOST_CHARACTERS:
            yield bad_record(where, TOO_LONG)
            rest = (file.readline(MOST_CHARACTERS) for _ in range(_MOST_SKIPPED))
            if not any(not part or part.endswith("\n") for part in rest):
                raise UsageError(f"{where}: {TOO_LONG}")
        elif text := line.lstrip("\ufeff").rstrip():  # joined files each keep their byte-order mark
            try:
                yield make_record(where, DECODER.decode(text))
            except json.JSONDecodeError as error:
                yield bad_record(f"{where}, column {error.colno}", f"not valid JSON ({error.msg}).")
            except (ValueError, RecursionError) as error:
                yield bad_record(where, _explain(error))


def _read_values(file: TextIO, name: str) -> Iterator[Record]:
    """A syntax error in an array or an indented object cannot be skipped, as it hides where records end."""
    text, start = file.read(_BLOCK), 0
    state, line, number, gap = "top level", 1, 1, 0
    while text:
        if (space := _SPACE.match(text, start)) or text[start] in _PUNCTUATION[state]:
            state, end = _PUNCTUATION[state].get(text[start], state), space.end() if space else start + 1
            if (gap := gap + end - start) > MOST_CHARACTERS:
                raise UsageError(f"{name}, line {line}: {TOO_LONG}")
        elif state == "after item":
            break
        else:
            where = f"{name}, line {line}, record {number}"
            try:
                value, end = DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if _is_cut_short(error) and len(text) - start > MOST_CHARACTERS:
                    raise UsageError(f"{where}: {TOO_LONG}") from None
                # Doubling the text keeps the parsing of a long record linear.
                if _is_cut_short(error) and (more := file.read(max(len(text) - start, _BLOCK))):
                    text, start = text[start:] + more, 0
                    continue
                line += text.count("\n", start, error.pos)
                raise UsageError(f"{name}, line {line}: not valid JSON ({error.msg}).") from None
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{where}: {_explain(error)}") from None
            yield make_record(where, value)
            state, number, gap = "after item" if state == "before item" else state, number + 1, 0
        line += text.count("\n", start, end)
        text, start = (text, end) if end < len(text) else (file.read(_BLOCK), 0)
    if state != "top level":
        raise UsageError(f"{name}, line {line}: not valid JSON (a , must follow a record, and a ] the last).")


def _split_data_frame(record: Record) -> list[Record]:
    """By default, pandas saves a whole table as one object of the form {column: {index: cell}}."""
    columns = record.original
    index = next(iter(columns.values()), None)
    if not isinstance(index, dict) or not "".join(index).isdecimal():
        return [record]
    if not all(isinstance(cells, dict) and cells.keys() == index.keys() for cells in columns.values()):
        return [record]
    return [
        make_record(f"{record.where}, index {key}", {name: cells[key] for name, cells in columns.items()})
        for key in index
    ]


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    """A string or a short token, such as -Infinity, may continue in the next block of the file."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


def _explain(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})."
