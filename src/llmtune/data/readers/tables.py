"""This module reads CSV and TSV files as spreadsheets save them. Every cell stays text.

Column names, and then the rows, choose the delimiter. `csv.Sniffer` fails on a title or a single column,
and is misled by punctuation in the cells.
"""

import collections
import csv
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TextIO

from llmtune.core.limits import MOST_CHARACTERS
from llmtune.data.readers import headers
from llmtune.data.readers.records import TOO_LONG, Record, bounded_lines
from llmtune.errors import UsageError

_DELIMITERS = ",;\t|"
_FENCE = "```"


def read_table(
    file: TextIO, name: str, known: Collection[str], columns: Sequence[str] = ()
) -> Iterator[Record]:
    """Each row under the header is a record. A table with no known column name gets the given columns."""
    csv.field_size_limit(MOST_CHARACTERS)
    filled = ((index, line) for index, line in enumerate(bounded_lines(file, name)) if _has_content(line))
    if not (start := dict(itertools.islice(filled, headers.ROWS_SEARCHED))):
        return
    default = "\t" if ".tsv" in name.lower() else ","
    header_index, delimiter = _find_header(start, known, default)
    header = [] if headers.known_names(_split([start[header_index]], delimiter), known) else list(columns)
    if header:
        fitting = (
            candidate for candidate in _DELIMITERS if len(_split(start.values(), candidate)) == len(header)
        )
        delimiter = next(fitting, delimiter)
    titles = [line for above, line in start.items() if above < header_index]
    remarks = [headers.title_remark(titles)] if titles else []
    if is_unquoted := delimiter == "\t" and _has_stray_quotes(file, name):
        remarks.append("open a file that quotes no cell, so its quotation marks are kept as text")
    reader = csv.reader(
        itertools.islice(bounded_lines(file, name), header_index, None),
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        delimiter=delimiter,
        strict=True,
        # A space after each delimiter is the file's style, not its text, if the header has one too.
        skipinitialspace=not header and f"{delimiter} " in start[header_index],
    )
    rows = _rows(reader, name, header_index)
    if any(title.startswith(_FENCE) for title in titles):  # the table was copied out of Markdown
        rows = (row for row in rows if row.cells != [_FENCE])
    if not header:
        where, header, *_ = next(rows)
        remarks += headers.check_header(where, header, known)
    advice = f", and text that holds {delimiter!r} must be in double quotes"
    yield from headers.as_records(header, rows, known, remarks, advice)


def _rows(reader: Any, name: str, skipped: int) -> Iterator[headers.TableRow]:
    first, delimiter = skipped + 1, reader.dialect.delimiter
    try:
        for cells in reader:
            last, lines = skipped + reader.line_num, delimiter.join(cells).split("\n")
            if (
                len(lines) > 1
                and len(cells) > 1
                and all(line.count(delimiter) == len(cells) - 1 for line in lines)
            ):
                remark = "have a cell whose lines each look like a row, so a stray quote may have joined them"
                yield headers.TableRow(f"{name}, lines {first} to {last}", cells, remark)
            else:
                yield headers.TableRow(f"{name}, line {first}", cells)
            first = last + 1
    except csv.Error as error:
        problem = TOO_LONG if "field limit" in str(error) else f"broken quoting ({error})."
        raise UsageError(f"{name}, line {first}: {problem}") from None


def _find_header(lines: dict[int, str], known: Collection[str], default: str) -> tuple[int, str]:
    """The header is the first line, unless only titles are above the first one with a known column name."""

    texts = list(lines.values())
    for count, (index, line) in enumerate(lines.items()):
        cells = _split([line], delimiter := _best_delimiter(texts[count:], known, default))
        if not headers.known_names(cells, known):
            continue
        above, below = [_widest(text, line) for text in texts[:count]], texts[count + 1 :]
        is_in_a_cell = "".join(texts[:count]).count('"') % 2
        fits = bool(below) and (len(_split(below, delimiter)) > 1) == (len(cells) > 1)
        if (
            above
            and fits
            and not is_in_a_cell
            and headers.are_titles(above, cells, known, index - 1 not in lines)
        ):
            return index, delimiter
        break
    return min(lines), _best_delimiter(texts, known, default)


def _best_delimiter(lines: Sequence[str], known: Collection[str], default: str) -> str:
    """Of the delimiters that find the most known names in the first line, takes one that the rows fit."""

    def merit(delimiter: str) -> tuple[int, int, int, bool]:
        header, fitting = _split(lines[:1], delimiter), 0
        with suppress(csv.Error):
            for row in csv.reader(lines[1:], delimiter=delimiter, strict=True):
                fitting += len(row) == len(header) > 1
        # In a name, as in prose, a comma has a space after it.
        width = len(_split([lines[0].replace(f"{delimiter} ", " ")], delimiter))
        return headers.known_names(header, known), fitting, width + len(header), delimiter == default

    return max(_DELIMITERS, key=merit)


def _widest(line: str, header: str) -> list[str]:
    """Splits a line into the most cells that it could have. In prose, punctuation has a space after it."""
    rows = (
        _split([line if f"{delimiter} " in header else line.replace(f"{delimiter} ", " ")], delimiter)
        for delimiter in _DELIMITERS
    )
    return max(rows, key=lambda cells: sum(map(bool, map(str.strip, cells))))


def _split(lines: Iterable[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter))


def _has_content(line: str) -> bool:
    is_hint = line.startswith("sep=")  # Excel's
    return not is_hint and bool(line.replace('""', "").strip(f"{_DELIMITERS} \n"))


def _has_stray_quotes(file: TextIO, name: str) -> bool:
    """Many TSV files quote nothing, so a cell may well open with a quotation mark."""
    try:
        collections.deque(csv.reader(bounded_lines(file, name), delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return True
    return False
