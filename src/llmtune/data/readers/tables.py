"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import collections
import csv
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TextIO

from llmtune.data.readers.records import (
    MOST_CHARACTERS,
    TOO_LONG,
    Record,
    bad_record,
    make_record,
    plain_name,
)
from llmtune.errors import UsageError

_LINES_SEARCHED = 20  # for the header
_DELIMITERS = ",;\t|"


def read_table(
    file: TextIO, name: str, known: Collection[str], columns: Sequence[str] = ()
) -> Iterator[Record]:
    """`known` names tell a header from a title above it. A table with none of them has these `columns`."""
    csv.field_size_limit(MOST_CHARACTERS)
    start = list(itertools.islice(_lines(file), _LINES_SEARCHED))
    if not any(map(str.strip, start)):
        return
    place, delimiter = _find_header(start, known, default="\t" if ".tsv" in name.lower() else ",")
    if columns and any(plain_name(cell).strip('"') in known for cell in start[place].split(delimiter)):
        columns = ()
    elif columns:
        fitting = (
            each
            for each in _DELIMITERS
            if len(next(csv.reader(start[place:], delimiter=each))) == len(columns)
        )
        delimiter = next(fitting, delimiter)
    titles = [line for line in start[:place] if line.strip(f"{delimiter} \n") and not line.startswith("sep=")]
    remark = (
        f"follow a title above the header, which is left out: {titles[0].strip()[:60]!r}" if titles else None
    )
    if is_unquoted := delimiter == "\t" and _has_stray_quotes(file):
        remark = remark or "open a file that quotes no cell, so its quotation marks are kept as text"
    # A space after each separator is the file's style, not its text, if the header has one too.
    reader = csv.reader(
        itertools.islice(_lines(file), place, None),
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=not columns and f"{delimiter} " in start[place],
    )
    line = place + 1
    try:
        header = list(columns) or next(reader)
        names = [column for column in header if column.strip()]
        if len(set(names)) < len(names):
            raise UsageError(f"{name}: the header names a column twice: {', '.join(header)}.")
        line = place + reader.line_num + 1
        for cells in reader:
            where, line = f"{name}, line {line}", place + reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            row = {column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}
            is_index = not header[0].strip() and cells[0].isdecimal()  # as pandas writes one
            if sum(map(bool, cells[is_index:])) > sum(map(bool, row.values())):
                yield bad_record(
                    where,
                    f"a cell is under no column name ({', '.join(names)}). The header must name all, "
                    f"and text that holds {delimiter!r} must be in double quotes.",
                )
            elif cells == header:
                yield Record(where, {}, {}, remark="repeat the header, and were dropped")
            else:
                yield make_record(where, row, remark)
                remark = None
    except csv.Error as error:
        problem = TOO_LONG if "field limit" in str(error) else f"broken quoting ({error})."
        raise UsageError(f"{name}, line {line}: {problem}") from None


def _find_header(lines: list[str], known: Collection[str], default: str) -> tuple[int, str]:
    """The first line with a known name, or else with anything, and the delimiter that suits it best."""
    found = []
    for place, line in enumerate(lines):
        if line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep="):
            cells = {each: [plain_name(cell).strip('"') for cell in line.split(each)] for each in _DELIMITERS}
            names, _, _, delimiter = max(
                (sum(cell in known for cell in row), len(row), each == default, each)
                for each, row in cells.items()
            )
            if names:
                return place, delimiter
            found.append((place, delimiter))
    return next(iter(found), (0, default))


def _has_stray_quotes(file: TextIO) -> bool:
    """Many TSV files quote nothing, so that a cell may well open with a quotation mark."""
    try:
        collections.deque(csv.reader(_lines(file), delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return True
    return False


def _lines(file: TextIO) -> Iterator[str]:
    file.seek(0)
    return iter(lambda: file.readline(MOST_CHARACTERS + 1), "")
