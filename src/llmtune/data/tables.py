"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Collection, Iterator
from typing import TextIO

from llmtune.data.records import MOST_CHARACTERS, TOO_LONG, Record, bad_record, make_record, plain_name
from llmtune.errors import UsageError

_LINES_SEARCHED = 20  # for the header
_DELIMITERS = ",;\t|"


def read_table(file: TextIO, name: str, known: Collection[str]) -> Iterator[Record]:
    """`known` are the column names by which a header is told from a title above it."""
    csv.field_size_limit(MOST_CHARACTERS)
    lines = iter(lambda: file.readline(MOST_CHARACTERS + 1), "")
    start = list(itertools.islice(lines, _LINES_SEARCHED))
    if not any(map(str.strip, start)):
        return
    place, delimiter = _find_header(start, known, default="\t" if ".tsv" in name.lower() else ",")
    titles = [line for line in start[:place] if line.strip(f"{delimiter} \n") and not line.startswith("sep=")]
    remark = (
        f"follow a title above the header, which is left out: {titles[0].strip()[:60]!r}" if titles else None
    )
    # A space after each separator is the file's style, not its text, if the header has one too.
    reader = csv.reader(
        itertools.chain(start[place:], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in start[place],
    )
    line = place + 1
    try:
        header = next(reader)
        names = [column for column in header if column.strip()]
        if len(set(names)) < len(names):
            raise UsageError(f"{name}: the header names a column twice: {', '.join(header)}.")
        line = place + reader.line_num + 1
        for cells in reader:
            where, line = f"{name}, line {line}", place + reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            row = {column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}
            if sum(map(bool, cells)) > sum(map(bool, row.values())):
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
    """The line and delimiter that give the most known names; of those the first line, and the most cells."""
    found = []
    for place, line in enumerate(lines):
        if line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep="):
            cells = {each: [plain_name(cell).strip('"') for cell in line.split(each)] for each in _DELIMITERS}
            ranks = {each: (sum(cell in known for cell in cells[each]), len(cells[each])) for each in cells}
            delimiter = max(ranks, key=lambda each: (ranks[each], each == default))
            found.append((ranks[delimiter][0], -place, delimiter))
            if ranks[delimiter][0] == ranks[delimiter][1]:
                break
    _, place, delimiter = max(found, default=(0, 0, default))
    return -place, delimiter
