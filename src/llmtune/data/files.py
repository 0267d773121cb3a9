"""Reads rows from files.

JSON and CSV go through the standard library, because Arrow would force one type on each column: it rejects
mixed types, turns `007` into 7, and gives every tool schema the other schemas' keys.
"""

import codecs
import csv
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from llmtune.errors import UsageError, first_line

_PIECE_CHARACTERS = 100_000


@dataclass(frozen=True)
class Record:
    where: str  # such as "chats.jsonl, line 7"
    fields: dict[str, Any]  # under lower-case names, without nulls
    original: dict[str, Any]
    opens: bool = True  # a streamed text file comes in pieces, of which only the first does
    closes: bool = True


def make_record(where: str, row: Any) -> Record:
    if not isinstance(row, dict):
        raise UsageError(f"{where}: a row must be an object with named fields, not {type(row).__name__}.")
    fields = {str(name).strip().lower(): value for name, value in row.items() if value is not None}
    if len(fields) < sum(value is not None for value in row.values()):
        raise UsageError(f"{where}: two fields differ only in case or spaces: {', '.join(map(str, row))}.")
    return Record(where, fields, row)


def without_nulls(value: Any) -> Any:
    """Undoes Arrow's filling of every object with the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def read_file(path: Path, by_line: bool, streaming: bool = False) -> Iterator[Record]:
    """A text file is one row, or with `by_line` a row for each line."""
    reader = READERS.get(path.suffix.lower())
    if reader is _read_text and (by_line or streaming):
        reader = _read_lines if by_line else _read_text_in_pieces
    if reader is None:
        raise UsageError(f"{path}: unknown kind of file. The name must end in one of {', '.join(READERS)}.")
    try:
        yield from reader(path)
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (OSError, pyarrow.ArrowException, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}") from None


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig")


def _read_text(path: Path) -> Iterator[Record]:
    with _open_text(path) as file:
        yield make_record(str(path), {"text": file.read()})


def _read_text_in_pieces(path: Path) -> Iterator[Record]:
    with _open_text(path) as file:
        pieces = iter(lambda: file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS), "")
        for number, (text, following) in enumerate(itertools.pairwise(itertools.chain(pieces, [""])), 1):
            fields = {"text": text}
            yield Record(f"{path}, piece {number}", fields, fields, opens=number == 1, closes=not following)


def is_read_whole(path: Path) -> bool:
    """Whether it is a JSON array, which has no rows until it has been parsed to its end."""
    if READERS.get(path.suffix.lower()) is not _read_json:
        return False
    with suppress(OSError, UnicodeError), _open_text(path) as file:
        return file.read(4096).lstrip().startswith("[")
    return False  # reading it will give the error


def _read_lines(path: Path) -> Iterator[Record]:
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield make_record(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def _read_json(path: Path) -> Iterator[Record]:
    """An array, or one object a line. The content decides, because extensions often lie."""
    with _open_text(path) as file:
        opening = next((line.strip() for line in file if line.strip()), "")
        file.seek(0)
        if opening.startswith("[") or opening == "{":
            rows = _parse_json(file.read(), path, first_line_number=1)
            for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
                yield make_record(f"{path}, row {number}", row)
        else:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield make_record(f"{path}, line {number}", _parse_json(line.rstrip(), path, number))


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise UsageError(
            f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None


def _read_table(path: Path) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # the default of 128 KiB is less than a long document
    with _open_text(path) as file:
        heading = next((line for line in file if line.strip()), "")
        file.seek(0)
        delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=heading.count)
        # A space after each separator is the file's style, not its text, if the header has one too.
        reader = csv.reader(
            file, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in heading
        )
        rows = (cells for cells in reader if any(cell.strip() for cell in cells))
        try:
            if heading.strip("\r\n") == f"sep={delimiter}":  # Excel's hint
                next(rows)
            header = next(rows, [])
            names = [name for name in header if name.strip()]
            if len(set(names)) < len(names):
                raise UsageError(f"{path}: the header names a column twice: {', '.join(header)}.")
            for cells in rows:
                where = f"{path}, line {reader.line_num}"
                row = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
                if sum(map(bool, cells)) > sum(map(bool, row.values())):
                    raise UsageError(
                        f"{where}: a cell is under no column name ({', '.join(names)}). The first line must "
                        f"name every column, and text that holds {delimiter!r} must be in double quotes."
                    )
                yield make_record(where, row)
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: broken quoting ({error}).") from None


def _read_parquet(path: Path) -> Iterator[Record]:
    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield make_record(f"{path}, row {number}", without_nulls(row))


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_text,
    ".md": _read_text,
}
