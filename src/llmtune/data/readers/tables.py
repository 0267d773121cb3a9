"""This module reads CSV and TSV files as spreadsheets save them. Every cell stays text.

Column names choose the delimiter. `csv.Sniffer` fails on a title or a single column, and is misled by
punctuation in the cells.
"""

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
    """Each row under the header is a record. A table with no known column name gets the given columns."""
    csv.field_size_limit(MOST_CHARACTERS)
    first = next((place for place, line in enumerate(_lines(file, name)) if _has_content(line)), None)
    if first is None:
        return
    start = list(itertools.islice(_lines(file, name), first + _LINES_SEARCHED))
    default = "\t" if ".tsv" in name.lower() else ","
    place, delimiter, is_known = _find_header(start, known, default)
    header = [] if is_known else list(columns)
    if header:
        fitting = (each for each in _DELIMITERS if len(_split(start[place:], each)) == len(header))
        delimiter = next(fitting, delimiter)
    remarks = []
    if titles := [line.strip()[:60] for line in start[:place] if _has_content(line)]:
        remarks.append(f"follow a title above the header, which is left out: {', '.join(map(repr, titles))}")
    if is_unquoted := delimiter == "\t" and _has_stray_quotes(file, name):
        remarks.append("open a file that quotes no cell, so its quotation marks are kept as text")
    reader = csv.reader(
        itertools.islice(_lines(file, name), place, None),
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        delimiter=delimiter,
        strict=True,
        # A space after each delimiter is the file's style, not its text, if the header has one too.
        skipinitialspace=not header and f"{delimiter} " in start[place],
    )
    line = place + 1
    try:
        header = header or next(reader)
        names = [column for column in header if column.strip()]
        if len(set(names)) < len(names):
            raise UsageError(f"{name}: the header names a column twice: {', '.join(header)}.")
        line = place + reader.line_num + 1
        for cells in reader:
            where, line = f"{name}, line {line}", place + reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if cells == header:
                yield Record(where, {}, {}, remark="repeat the header, and were dropped")
            else:
                record = _row_to_record(where, header, cells, delimiter, remarks)
                remarks = remarks if record.problem else []
                yield record
    except csv.Error as error:
        problem = TOO_LONG if "field limit" in str(error) else f"broken quoting ({error})."
        raise UsageError(f"{name}, line {line}: {problem}") from None


def _row_to_record(
    where: str, header: list[str], cells: list[str], delimiter: str, remarks: list[str]
) -> Record:
    pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
    if not header[0].strip() and cells[0].isdecimal():  # the index that pandas writes
        del pairs[0]
    if any(cell and not column.strip() for column, cell in pairs):
        return bad_record(
            where,
            f"a cell is under no column name ({', '.join(filter(str.strip, header))}). The header must name "
            f"all, and text that holds {delimiter!r} must be in double quotes.",
        )
    lines = delimiter.join(cells).split("\n")
    if len(lines) > 1 and len(header) > 1 and all(line.count(delimiter) == len(header) - 1 for line in lines):
        remarks = [*remarks, "span lines that each look like a row, so a stray quote may have joined them"]
    fields = {column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}
    return make_record(where, fields, ", and ".join(remarks) or None)


def _find_header(lines: list[str], known: Collection[str], default: str) -> tuple[int, str, bool]:
    """The header is the first line with a known column name, or else the first line with any content."""
    candidates = []
    for place, line in enumerate(lines):
        if _has_content(line):
            rows = {each: _split([line], each) for each in _DELIMITERS}
            matches, _, _, delimiter = max(
                (sum(plain_name(cell).strip('"') in known for cell in row), len(row), each == default, each)
                for each, row in rows.items()
            )
            candidates.append((place, delimiter, matches > 0))
    return max(candidates, key=lambda candidate: candidate[2])


def _split(lines: list[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter))


def _has_content(line: str) -> bool:
    return bool(line.strip(f"{_DELIMITERS} \n")) and not line.startswith("sep=")  # Excel's hint


def _has_stray_quotes(file: TextIO, name: str) -> bool:
    """Many TSV files quote nothing, so a cell may well open with a quotation mark."""
    try:
        collections.deque(csv.reader(_lines(file, name), delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return True
    return False


def _lines(file: TextIO, name: str) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS:
            raise UsageError(f"{name}, line {number}: {TOO_LONG}")
        yield line
