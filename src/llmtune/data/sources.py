"""Where rows come from: files, folders, the Hub or memory."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import datasets
from datasets.fingerprint import Hasher

from llmtune.data.files import READERS, Record, make_record, read_file, without_nulls
from llmtune.errors import UsageError, did_you_mean, first_line

logger = logging.getLogger(__name__)

TRAIN_SPLITS = ("train", "train_sft")
EVAL_SPLITS = ("validation", "test", "test_sft")


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def records(self, by_line: bool = False) -> Iterator[Record]: ...

    def fingerprint(self) -> str:
        """Changes whenever the records do."""


@dataclass(frozen=True)
class Files:
    name: str
    paths: list[Path]
    streaming: bool = False

    def records(self, by_line: bool = False) -> Iterator[Record]:
        for path in self.paths:
            yield from read_file(path, by_line, self.streaming)

    def fingerprint(self) -> str:
        digests = []
        for path in self.paths:
            try:
                with path.open("rb") as file:
                    digests.append((str(path), hashlib.file_digest(file, "sha256").hexdigest()))
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        return Hasher.hash(digests)


@dataclass(frozen=True)
class Rows:
    name: str
    rows: Iterable[Any]

    def records(self, by_line: bool = False) -> Iterator[Record]:
        from_arrow = isinstance(self.rows, datasets.Dataset | datasets.IterableDataset)
        for number, row in enumerate(self.rows, 1):
            yield make_record(f"{self.name}, row {number}", without_nulls(row) if from_arrow else row)

    def fingerprint(self) -> str:
        return Hasher.hash(getattr(self.rows, "_fingerprint", self.rows))


def open_source(
    spec: Any, splits: Sequence[str], cache_dir: str | None, token: str | None, streaming: bool = False
) -> Source:
    """Of a data set that has splits, the first of `splits` that it has is taken."""
    if isinstance(spec, datasets.IterableDataset | datasets.IterableDatasetDict) and not streaming:
        raise UsageError("An iterable data set can only be trained on, and needs --streaming.")
    if isinstance(spec, datasets.Dataset | datasets.IterableDataset | list | tuple):
        return Rows("data in memory", spec)
    if isinstance(spec, datasets.DatasetDict | datasets.IterableDatasetDict):
        return _pick_split("data in memory", spec, splits)
    if not isinstance(spec, str):
        raise UsageError(
            f"A data set must be a name, a list of dicts or a datasets.Dataset, not {type(spec).__name__}."
        )
    path = Path(spec)
    if path.is_file() or path.is_dir():
        return Files(spec, _files_under(path) if path.is_dir() else [path], streaming)
    if path.suffix.lower() in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", spec):
        siblings = map(str, path.parent.glob("*"))
        raise UsageError(f"There is no data file {spec}.{did_you_mean(spec, siblings)}")
    try:
        loaded = datasets.load_dataset(spec, cache_dir=cache_dir, token=token, streaming=streaming)
    except Exception as error:  # datasets and its HTTP client share no base class
        raise UsageError(
            f"{spec} is not a file or folder, and loading it from the Hub failed: {first_line(error)}"
        ) from None
    return _pick_split(spec, loaded, splits)


def _pick_split(name: str, loaded: Mapping[str, datasets.Dataset], splits: Sequence[str]) -> Rows:
    for split in splits:
        if split in loaded:
            return Rows(f"{name} ({split})", loaded[split])
    raise UsageError(f"{name} has no split called {' or '.join(splits)}. It has: {', '.join(loaded)}.")


def _files_under(folder: Path) -> list[Path]:
    paths = []
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if path.suffix.lower() in READERS:
            paths.append(path)
        else:
            logger.warning("Skipping %s: unknown kind of file.", path)
    if not paths:
        raise UsageError(f"The folder {folder} holds no file that ends in one of {', '.join(READERS)}.")
    return paths
