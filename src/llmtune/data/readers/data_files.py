"""This module reads a data file of any supported kind, compression and encoding.

JSON and CSV go through the standard library, because Arrow would force one type on each column: it rejects
mixed types, turns `007` into 7, and gives every tool schema the other schemas' keys.
"""

import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.parquet

from llmtune.data.readers.file_names import KINDS, suffix_of
from llmtune.data.readers.json_files import read_json
from llmtune.data.readers.records import Record, from_arrow
from llmtune.data.readers.tables import read_table
from llmtune.data.readers.text_files import read_document, read_lines
from llmtune.data.readers.workbooks import read_workbook
from llmtune.errors import UsageError, first_line

_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_GZIP_SIGNATURE = b"\x1f\x8b"
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_START_BYTES = 4096
_RECORDS_AT_ONCE, IMAGES_AT_ONCE = 1024, 32


@dataclass(frozen=True)
class Reading:
    """These settings apply to every file of a data set."""

    known: Collection[str] = ()  # column names that identify a header
    encoding: str | None = None
    streaming: bool = False
    header: Sequence[str] = ()  # for a table that has none


def read_file(path: Path, by_line: bool, reading: Reading) -> Iterator[Record]:
    """A file is read one record at a time. Plain text is one document, unless it is read by line."""
    encoding = reading.encoding
    try:
        with path.open("rb") as raw:
            # Downloads often gain or lose compression and keep their name.
            binary = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_SIGNATURE) else raw
            start = binary.read(_START_BYTES)
            binary.seek(0)
            detected = json.detect_encoding(start)
            if encoding is None or detected in _ENCODINGS_WITH_BOM:  # --encoding may be meant for other files
                encoding = detected
            kind = _find_kind(path, start, encoding)
            if kind in ("parquet", "arrow"):
                yield from _read_arrow(binary, path, kind, start)
                return
            if kind == "workbook":
                yield from read_workbook(binary, str(path), reading.known)
                return
            file = io.TextIOWrapper(binary, encoding)
            if kind == "json":
                yield from read_json(file, str(path))
            elif kind == "table":
                yield from read_table(file, str(path), reading.known, reading.header)
            elif by_line:
                yield from read_lines(file, str(path))
            else:
                yield from read_document(file, str(path), reading.streaming)
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {str(encoding).upper()} text ({error}). Name its --encoding, such as "
            "cp1252 or gb18030, or save it as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}") from None


def _find_kind(path: Path, start: bytes, encoding: str) -> str:
    """The extension gives a file's kind, except that JSON is recognised under the name of any text file."""
    signed = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
    kind = KINDS.get(suffix_of(path)) or next(signed, None)
    text = start.decode(encoding, "ignore").lstrip()
    if "".join(text[:200].split()).startswith(('{"', '[{"')):
        first_line, newline, _ = text.partition("\n")
        is_prose = newline and first_line.rstrip()[-1] not in "{}[],"
        if kind is None or (kind in ("text", "table") and not is_prose):
            return "json"
    if kind is None:
        raise UsageError(
            f"{path}: unknown kind of file. It is not JSON, and ends in none of {', '.join(KINDS)}."
        )
    return kind


def _read_arrow(file: io.BufferedIOBase, path: Path, kind: str, start: bytes) -> Iterator[Record]:
    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(file)
        batches = table.iter_batches(
            IMAGES_AT_ONCE if "binary" in str(table.schema_arrow) else _RECORDS_AT_ONCE
        )
    elif start.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
        yield from_arrow(f"{path}, record {number}", fields)
