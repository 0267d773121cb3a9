"""Reads one sheet of an Excel workbook as a table of text: the first that has a known column, if any has."""

import datetime
import io
import itertools
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

from llmtune.data.readers import headers
from llmtune.data.readers.records import Record
from llmtune.errors import UsageError, first_line

# openpyxl keeps all of a workbook's text in memory, and a small archive can unpack into any size.
_MOST_BYTES, _MOST_RATIO = 2**27, 100


def read_workbook(file: io.BufferedIOBase, name: str, known: Collection[str]) -> Iterator[Record]:
    try:
        sheets = _sheets(file, name)
    except UsageError:
        raise
    except Exception as error:  # the archive, its XML and openpyxl each have their own
        raise UsageError(f"Cannot read {name}: {first_line(error)}") from None
    if not sheets:
        return
    starts = {title: list(itertools.islice(rows, headers.ROWS_SEARCHED)) for title, rows in sheets.items()}
    title = max(starts, key=lambda title: any(headers.known_names(row.cells, known) for row in starts[title]))
    start, rows, others = starts[title], sheets[title], [repr(other) for other in sheets if other != title]
    filled = [row for row in start if any(map(str.strip, row.cells))]
    header = next((row for row in filled if headers.known_names(row.cells, known)), filled[0])
    above, has_gap = filled[: filled.index(header)], start[start.index(header) - 1] not in filled
    if above and not headers.are_titles([row.cells for row in above], header.cells, known, has_gap):
        header, above = filled[0], []
    remarks = [headers.title_remark(" ".join(row.cells) for row in above)] if above else []
    remarks += headers.check_header(header.where, header.cells, known)
    if others:
        remarks.append(f"open the sheet {title!r}; not read are {', '.join(others)}")
    yield from headers.as_records(
        header.cells, itertools.chain(start[start.index(header) + 1 :], rows), known, remarks
    )


def _sheets(file: io.BufferedIOBase, name: str) -> dict[str, Iterator[headers.TableRow]]:
    """Returns the rows of each visible sheet that has any, from its first filled one on."""
    import openpyxl

    for part in zipfile.ZipFile(file).infolist():
        if part.file_size > max(_MOST_BYTES, _MOST_RATIO * part.compress_size):
            raise UsageError(
                f"{name} unpacks into {part.file_size:,} bytes, which is too many. Save it as CSV."
            )
    values, formulas = (
        openpyxl.load_workbook(file, read_only=True, data_only=data_only) for data_only in (True, False)
    )
    sheets: dict[str, Iterator[headers.TableRow]] = {}
    for sheet in (sheet for sheet in values.worksheets if sheet.sheet_state == "visible"):
        rows = _rows(sheet, formulas[sheet.title], name)
        if first := next((row for row in rows if any(map(str.strip, row.cells))), None):
            sheets[sheet.title] = itertools.chain([first], rows)
    return sheets


def _rows(sheet: Any, formulas: Any, name: str) -> Iterator[headers.TableRow]:
    for view in (sheet, formulas):
        view.reset_dimensions()  # some writers state too few rows, and openpyxl would stop there
    width = 0
    try:
        for number, (cells, written) in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
            broken = (
                f"the cell {source.coordinate} holds {cell.value or 'a formula that was never calculated'}."
                for cell, source in zip(cells, written, strict=True)
                if cell.data_type == "e"
                or (source.data_type == "f" and (cell.value, cell.data_type) == (None, "n"))
            )
            texts, width = [_as_text(cell.value) for cell in cells], max(width, len(cells))
            yield headers.TableRow(
                f"{name}, row {number}", texts + [""] * (width - len(texts)), None, next(broken, None)
            )
    except (SyntaxError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read {name}: {first_line(error)}") from None


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else unescape(str(value))
