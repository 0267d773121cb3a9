"""Finds a table's header, and turns the rows under it into records. No record is lost to a title."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from llmtune.data.readers.records import Record, bad_record, make_record, plain_name
from llmtune.errors import UsageError

ROWS_SEARCHED = 20  # for the header
_MOST_WORDS_IN_A_NAME = 3


class TableRow(NamedTuple):
    where: str
    cells: list[str]
    remark: str | None = None
    problem: str | None = None


def known_names(cells: Sequence[str], known: Collection[str]) -> int:
    return sum(plain_name(cell).strip('"') in known for cell in cells)


def are_titles(
    above: Sequence[Sequence[str]], header: Sequence[str], known: Collection[str], has_gap: bool
) -> bool:
    """Tells whether the rows above a likely header are too narrow, or too few, to be a table themselves."""
    width, widest, is_alone = _filled(header), max(map(_filled, above)), len(above) == 1
    if widest == 1:
        return width > 1 or is_alone
    is_sure = known_names(header, known) > 1
    return (is_sure and widest < width) or (has_gap and (is_sure or is_alone))


def title_remark(titles: Iterable[str]) -> str:
    quoted = ", ".join(repr(title.strip()[:60]) for title in titles)
    return f"follow a title above the header, which is left out: {quoted}"


def check_header(where: str, header: Sequence[str], known: Collection[str]) -> list[str]:
    """Returns any remarks on the header."""
    names = [column.strip() for column in header if column.strip()]
    if len(set(names)) < len(names):
        raise UsageError(f"{where}: the header names a column twice: {', '.join(header)}.")
    if len(names) != 1 or known_names(names, known):
        return []
    # A lone column may have any name, so nothing later would notice that it has none.
    is_text = len(names[0].split()) > _MOST_WORDS_IN_A_NAME or names[0].endswith(tuple(".?!。？！"))
    if is_text:
        raise UsageError(
            f"{where}: the header would be {names[0][:60]!r}, which reads like a record or a title. "
            "Start the table with a row that names its columns."
        )
    return [f"follow {names[0]!r}, which is taken as the header and not as a record"]


def as_records(
    header: list[str], rows: Iterable[TableRow], known: Collection[str], remarks: list[str], advice: str = ""
) -> Iterator[Record]:
    """The `remarks` about the whole table go on its first good record."""
    is_doubtful = not known_names(header, known)
    for index, row in enumerate(rows):
        if is_doubtful and index < ROWS_SEARCHED and known_names(row.cells, known) == _filled(row.cells) > 0:
            row = row._replace(
                remark="look like a header, but are read as records, as are all rows but the first"
            )
        pairs = list(zip(itertools.chain(header, itertools.repeat("")), row.cells, strict=False))
        if pairs and not header[0].strip() and row.cells[0].isdecimal():  # the index that pandas writes
            del pairs[0]
        if row.problem:
            yield bad_record(row.where, row.problem)
        elif row.cells == header:
            yield Record(row.where, {}, {}, remark="repeat the header, and were dropped")
        elif any(cell and not column.strip() for column, cell in pairs):
            names = ", ".join(filter(str.strip, header))
            yield bad_record(
                row.where, f"a cell is under no column name ({names}). The header must name all{advice}."
            )
        elif _filled(row.cells):
            fields = {
                column: cell
                for column, cell in (dict.fromkeys(header) | dict(pairs)).items()
                if column.strip()
            }
            record = make_record(
                row.where, fields, ", and ".join(filter(None, [*remarks, row.remark])) or None
            )
            remarks = remarks if record.problem else []
            yield record


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
