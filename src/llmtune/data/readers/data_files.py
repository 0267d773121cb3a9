"""Opens a data file of any kind, compression and encoding.

JSON and CSV go through the standard library, because Arrow would force one type on each column: it rejects
mixed types, turns `007` into 7, and gives every tool schema the other schemas' keys.
"""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TextIO

import pyarrow
import pyarrow.parquet

from llmtune.data.readers.json_files import read_json
from llmtune.data.readers.records import Record, from_arrow, make_record
from llmtune.data.readers.tables import read_table
from llmtune.errors import UsageError, first_line

KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".txt", ".md"), "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_MARKS = {  # UTF-32's starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_START_BYTES, _PIECE_CHARACTERS = 4096, 100_000


@dataclass(frozen=True)
class Reading:
    """How files are read."""

    known: Collection[str] = ()  # column names
    encoding: str | None = None
    streaming: bool = False
    header: Sequence[str] = ()  # for a table that has none


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, by_line: bool, reading: Reading) -> Iterator[Record]:
    """A text file is one row, or with `by_line` a row for each line."""
    encoding = reading.encoding
    try:
        with _open(path) as binary:
            start = binary.read(_START_BYTES)
            binary.seek(0)
            encoding = _find_encoding(start, reading.encoding)
            kind = _find_kind(path, start, encoding)
            if kind in ("parquet", "arrow"):
                yield from _read_batches(_batches(binary, kind, start), path)
                return
            file = io.TextIOWrapper(binary, encoding)
            if kind == "json":
                yield from read_json(file, str(path))
            elif kind == "table":
                yield from read_table(file, str(path), reading.known, reading.header)
            else:
                yield from _read_text(file, path, by_line, reading.streaming)
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {str(encoding).upper()} text ({error}). Name its --encoding, such as "
            "cp1252 or gb18030, or save it as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}") from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")  # type: ignore[return-value]


def _find_encoding(start: bytes, asked: str | None) -> str:
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if not asked and len(start) > 1 and (start[0] == 0) != (start[1] == 0):  # UTF-16 with no mark
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return asked or "utf-8"


def _find_kind(path: Path, start: bytes, encoding: str) -> str:
    kind, text = KINDS.get(suffix_of(path)), start.decode(encoding, "ignore").lstrip()
    if kind is None:
        kind = next((name for signature, name in _SIGNATURES.items() if start.startswith(signature)), None)
    opens_as_json = "".join(text[:200].split()).removeprefix("[").startswith('{"')
    line, is_whole, _ = text.partition("\n")
    is_prose = kind is not None and is_whole and not line.rstrip().endswith(tuple("{}[],"))
    if opens_as_json and not is_prose and kind in (None, "text", "table"):
        return "json"
    if kind is None:
        raise UsageError(
            f"{path}: unknown kind of file. It is not JSON, and ends in none of {', '.join(KINDS)}."
        )
    return kind


def _read_text(file: TextIO, path: Path, by_line: bool, in_pieces: bool) -> Iterator[Record]:
    if by_line:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield make_record(f"{path}, line {number}", {"text": line.removesuffix("\n")})
    elif in_pieces:
        pieces = iter(lambda: file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS), "")
        for number, (text, following) in enumerate(itertools.pairwise(itertools.chain(pieces, [""])), 1):
            fields = {"text": text}
            yield Record(f"{path}, piece {number}", fields, fields, opens=number == 1, closes=not following)
    else:
        fields = {"text": file.read()}  # a document may be longer than any row
        yield Record(str(path), fields, fields)


def _batches(file: IO[bytes], kind: str, start: bytes) -> Iterable[pyarrow.RecordBatch]:
    if kind == "parquet":
        return pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
    if not start.startswith(b"ARROW1"):
        return pyarrow.ipc.open_stream(file)
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _read_batches(batches: Iterable[pyarrow.RecordBatch], path: Path) -> Iterator[Record]:
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield from_arrow(f"{path}, row {number}", row)
