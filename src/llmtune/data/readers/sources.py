"""Opens the sources of records: files, folders, globs, Hub data sets and objects in memory."""

import hashlib
import json
import logging
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import pandas
from datasets.fingerprint import Hasher

from llmtune.core import compat
from llmtune.core.config.data_options import DataConfig
from llmtune.core.config.types import files_matching
from llmtune.data import modelscope
from llmtune.data.formats.builders import builders_of
from llmtune.data.formats.columns import STANDARD_COLUMNS, Naming, named_columns
from llmtune.data.formats.media import IMAGE_COLUMNS
from llmtune.data.formats.published import standardise
from llmtune.data.readers import dataset_info
from llmtune.data.readers.data_files import IMAGES_AT_ONCE, Reading, read_file
from llmtune.data.readers.file_names import KINDS, is_data, suffix_of
from llmtune.data.readers.groups import join_groups
from llmtune.data.readers.records import Record, from_arrow, make_record, numbered, plain_name
from llmtune.errors import UsageError, did_you_mean, first_line

logger = logging.getLogger(__name__)

TRAIN_SPLITS = ("train", "train_sft", "train_prefs")
EVAL_SPLITS = ("validation", "test", "test_sft", "test_prefs")
_HUB_NAME = re.compile(
    r"(?P<location>\w[\w.-]*(/[\w.-]+)?)(:(?P<subset>[\w.-]+))?(@(?P<split>[\w.]+(\[[\d%:-]+\])?))?"
)
SAMPLED = re.compile(r"(?P<source>.+)#(?P<count>[1-9]\d*)")


@dataclass(frozen=True)
class Source:
    name: str
    paths: Sequence[Path] = ()
    items: Iterable[Any] = ()
    reading: Reading = field(default_factory=Reading)
    naming: Naming = field(default_factory=Naming)
    max_records: int | None = None
    samples: int | None = None  # records to draw at random. If there are fewer, training repeats them.
    is_text: bool = False  # documents, rather than chats
    dropped: Mapping[int, str] = field(default_factory=dict)  # the reason for each, by its index

    def records(self, by_line: bool = False) -> Iterator[Record]:
        """Yields the records. If the first document has only one column, that column is the text."""
        naming, is_first = self.naming, True
        for index, record in numbered(self._chosen(by_line)):
            if (
                is_first
                and self.is_text
                and naming.columns.keys() <= {*naming.inherited}
                and len(record.original) == 1
            ):
                naming = Naming({"text": record.columns[0]})
            is_first = is_first and not record.original
            if index in self.dropped:
                yield Record(record.where, {}, {}, remark=self.dropped[index])
            elif self.is_text:
                yield replace(naming.apply(record), is_document=True)
            else:
                yield standardise(naming.apply(record))

    def fingerprint(self) -> str:
        """Returns a hash that changes whenever the records do."""
        rules = [self.reading.encoding, repr(self.naming), self.max_records, self.samples, str(self.dropped)]
        return Hasher.hash([*rules, list(map(_digest, self.paths)), compat.fingerprint_or_self(self.items)])

    def _chosen(self, by_line: bool) -> Iterator[Record]:
        drawn, taken = None, 0
        if (
            self.samples
            and (total := sum(record.is_counted for record in self._read(by_line))) > self.samples
        ):
            drawn = set(random.Random(0).sample(range(total), self.samples))
        for index, record in numbered(self._read(by_line)):
            if drawn is None or index in drawn:
                yield record
                taken += record.closes or self.reading.streaming
                if taken == self.max_records:
                    return

    def _read(self, by_line: bool) -> Iterator[Record]:
        records = self._read_rows(by_line)
        return records if self.is_text or self.naming.wanted else join_groups(records)

    def _read_rows(self, by_line: bool) -> Iterator[Record]:
        for path in self.paths:
            folder = path.parent
            for record in read_file(path, by_line, self.reading):
                yield replace(record, folder=folder)
        make = (
            from_arrow if isinstance(self.items, datasets.Dataset | datasets.IterableDataset) else make_record
        )
        for number, item in enumerate(_undecoded(self.items), 1):
            yield make(f"{self.name}, record {number}", item)


def _undecoded(items: Iterable[Any]) -> Iterable[Any]:
    """Keeps datasets from decoding images, which would have to be encoded again for the cache."""
    if isinstance(items, datasets.Dataset) and not items.format["type"] and "Image(" in repr(items.features):
        return (
            item for table in items.with_format("arrow").iter(IMAGES_AT_ONCE) for item in table.to_pylist()
        )
    return items


def open_source(spec: Any, config: DataConfig, for_training: bool = True) -> Source:
    splits = TRAIN_SPLITS if for_training else EVAL_SPLITS
    streaming = config.streaming and for_training
    entry = _find_entry(spec, config) if isinstance(spec, str) else dataset_info.Entry("")
    source = (
        _open_named(entry, splits, config, streaming)
        if entry.location
        else _open_object(spec, splits, streaming)
    )
    columns, is_text = dict(entry.naming.columns), config.reads_documents
    if is_text and "prompt" in columns:  # LLaMA-Factory's word for a document
        columns["text"] = columns.pop("prompt")
    naming = replace(
        entry.naming,
        columns=named_columns(config) | columns,
        inherited=tuple(name for name in config.inherited_columns if name not in columns),
        prefers_own=config.is_for_training,
        builders={} if is_text else builders_of(config),
    )
    most, samples = config.max_samples if for_training else config.max_eval_samples, entry.samples
    if streaming:  # a random choice would need all the data
        most, samples = min(filter(None, (most, samples)), default=None), None
    reading = Reading(STANDARD_COLUMNS | naming.wanted, config.encoding, streaming)
    return replace(source, reading=reading, naming=naming, max_records=most, samples=samples, is_text=is_text)


def data_folder(config: DataConfig) -> str | None:
    """Returns `--dataset_dir`, or else LLaMA-Factory's default, which its recipes rely on."""
    has_default = Path(dataset_info.DEFAULT_FOLDER, dataset_info.FILE).is_file()
    return config.dataset_dir or (dataset_info.DEFAULT_FOLDER if has_default else None)


def is_in_data_folder(spec: str, config: DataConfig) -> bool:
    if not (folder := data_folder(config)) or Path(spec).is_absolute():
        return False
    return spec in dataset_info.registered(folder) or bool(
        config.dataset_dir and files_matching(str(Path(folder, spec)))
    )


def _find_entry(spec: str, config: DataConfig) -> dataset_info.Entry:
    if config.dataset_dir and not Path(config.dataset_dir).is_dir():
        raise UsageError(f"--dataset_dir {config.dataset_dir} is not a folder.")
    if not files_matching(spec) and (sampled := SAMPLED.fullmatch(spec)):
        return replace(_find_entry(sampled["source"], config), samples=int(sampled["count"]))
    if (folder := data_folder(config)) and is_in_data_folder(spec, config):
        is_registered = spec in dataset_info.registered(folder)
        return (
            dataset_info.read_entry(spec, folder, modelscope.is_chosen(config.hub))
            if is_registered
            else dataset_info.Entry(str(Path(folder, spec)))
        )
    if not files_matching(spec) and (name := _HUB_NAME.fullmatch(spec)):
        if Path(name["location"]).exists() and not _is_saved_set(Path(name["location"])):
            raise UsageError(
                f"{spec}: {name['location']} is local, and has no splits or subsets. Name the files to read."
            )
        return dataset_info.Entry(
            name["location"], name["subset"], name["split"], is_on_modelscope=modelscope.is_chosen(config.hub)
        )
    return dataset_info.Entry(spec)


def _open_named(
    entry: dataset_info.Entry, splits: Sequence[str], config: DataConfig, streaming: bool
) -> Source:
    name, path = entry.location, Path(entry.location)
    splits = [entry.split] if entry.split else splits
    if _is_saved_set(path):
        return _open_object(datasets.load_from_disk(name), splits, streaming, name)
    if found := files_matching(name):
        return Source(
            name, [file for match in found for file in (_files_under(match) if match.is_dir() else [match])]
        )
    if suffix_of(path) in KINDS or not _HUB_NAME.fullmatch(name):
        raise UsageError(
            f"There is no data file {name}.{did_you_mean(name, map(str, path.parent.glob('*')))}"
        )
    access = {"cache_dir": config.cache_dir, "token": config.hub_token, "streaming": streaming}
    location = name
    if entry.is_on_modelscope:
        location = str(snapshot := modelscope.download(name, "dataset", None, config.cache_dir))
        if files := modelscope.listed_splits(snapshot, name, entry.subset):
            split = _choose_split(name, files, splits)
            return Source(f"{name} ({split})", [files[split]])
    sliced = entry.split if "[" in (entry.split or "") else None
    try:
        loaded = datasets.load_dataset(
            location, name=entry.subset, data_dir=entry.folder, split=sliced, **access
        )
    except Exception as error:  # datasets and its HTTP client share no base class
        known = dataset_info.registered(folder) if (folder := data_folder(config)) else []
        raise UsageError(
            f"{name} is not a file or folder, and loading it from the Hub failed: {first_line(error)}"
            + did_you_mean(name, known)
        ) from None
    loaded = datasets.DatasetDict({sliced: loaded}) if sliced else loaded
    return _open_object(loaded, splits, streaming, ":".join(filter(None, (name, entry.subset))))


def _is_saved_set(path: Path) -> bool:
    """Tells whether `save_to_disk` wrote this folder."""
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _open_object(data: Any, splits: Sequence[str], streaming: bool, name: str = "data in memory") -> Source:
    """Opens a data set in memory. If it has splits, the first of `splits` that it has is taken."""
    if isinstance(data, datasets.IterableDataset | datasets.IterableDatasetDict) and not streaming:
        raise UsageError("An iterable data set can only be trained on, and needs --streaming.")
    if isinstance(data, datasets.Dataset | datasets.IterableDataset | list | tuple):
        return Source(name, items=data)
    if isinstance(data, pandas.DataFrame):
        return Source(name, items=_frame_as_dicts(data))
    if not isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise UsageError(
            "A data set must be a name, a list of dicts, a pandas DataFrame or a datasets.Dataset, "
            f"not {type(data).__name__}."
        )
    split = _choose_split(name, data, splits)
    return Source(f"{name} ({split})", items=data[split])


def _frame_as_dicts(frame: pandas.DataFrame) -> list[dict[str, Any]]:
    """Goes through JSON, which turns NumPy's arrays and pandas' missing values into plain ones."""
    try:
        frame = frame.reset_index() if any(frame.index.names) else frame
        images = frame[[name for name in frame.columns if plain_name(name) in IMAGE_COLUMNS]]  # not JSON
        # A missing cell makes pandas store whole numbers as floats, and 7 would be trained as 7.0.
        rest = frame.drop(columns=images.columns).convert_dtypes()
        items = json.loads(rest.to_json(orient="records", date_format="iso", double_precision=15))
        for name, cells in images.items():
            for item, cell in zip(items, cells, strict=True):
                item[name] = cell.tolist() if hasattr(cell, "tolist") else cell
        return items
    except (ValueError, OverflowError) as error:
        raise UsageError(f"Cannot read the DataFrame: {first_line(error)}") from None


def _choose_split(name: str, loaded: Mapping[str, object], splits: Sequence[str]) -> str:
    for split in splits:
        if split in loaded:
            return split
    raise UsageError(
        f"{name} has no split called {' or '.join(splits)}. It has: {', '.join(loaded)}. Use NAME@SPLIT."
    )


def _files_under(folder: Path) -> list[Path]:
    paths = []
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if is_data(path):
            paths.append(path)
        else:
            logger.warning("Skipping %s, which is not a data file by its name.", path)
    if not paths:
        raise UsageError(f"The folder {folder} holds no file that ends in one of {', '.join(KINDS)}.")
    return paths


def _digest(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            return str(path), hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
