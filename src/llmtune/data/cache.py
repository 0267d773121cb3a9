"""Caches tokenized data on disk, under a hash of everything that it was made from."""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import transformers
from datasets.fingerprint import Hasher
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from llmtune.core import atomic, compat
from llmtune.core.config.data_options import DataConfig
from llmtune.data.duplicates.matches import Member, find_members
from llmtune.data.encoders.encoder import Encoder, encode_all
from llmtune.data.examples import SCHEMA, digest, to_batch
from llmtune.data.images.ids import keys_in
from llmtune.data.images.store import ImageStore
from llmtune.data.readers.sources import Source
from llmtune.data.report import Report
from llmtune.errors import UsageError

_EXAMPLES_PER_WRITE = 256


class Cache:
    """With `--overwrite_cache`, the cache rebuilds any entry that is older than the Unix time `began`."""

    def __init__(
        self,
        encoder: Encoder,
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        began: float,
        images: ImageStore | None = None,
    ) -> None:
        self._encoder, self._config, self._images, self._began = encoder, config, images, began
        is_built_in = type(encoder).__module__.startswith("llmtune.")  # the key has only llmtune's own code
        self._stale_before = began if config.overwrite_cache or not is_built_in else 0
        self._folder = Path(config.cache_dir or datasets.config.HF_DATASETS_CACHE) / "llmtune"
        self._recipe = [type(encoder).__name__, encoder.settings, _describe(tokenizer), _code_version()]

    def load(self, source: Source) -> tuple[datasets.Dataset, Report]:
        """Returns the source's examples, mapped from disk. It tokenizes them first if they are not cached."""
        # The same records name other images in another folder.
        folders = [str(path.parent.resolve()) for path in source.paths or [Path("here")] if self._images]
        table = self._path(
            ".arrow", source.name, source.fingerprint(), self._config.skip_bad_rows, folders, *self._recipe
        )
        _make_once(table, lambda: self._has(table), lambda: self._make(source, table))
        report = Report.model_validate_json(table.with_suffix(".json").read_bytes())
        return datasets.Dataset.from_file(str(table)), report

    def members(self, sources: Sequence[Source], by_prompt: bool) -> list[Member]:
        """Returns the records that are alike. Images may have changed, so with those each job searches."""
        by_line, stale_before = self._encoder.by_line, self._began if self._images else self._stale_before
        contents = [(source.name, source.fingerprint(), source.is_text) for source in sources]
        file = self._path(".json", contents, by_line, by_prompt, _code_version())
        _make_once(
            file,
            lambda: file.is_file() and file.stat().st_mtime >= stale_before,
            lambda: atomic.write(file, json.dumps(find_members(sources, by_line, by_prompt))),
        )
        return [Member(*member) for member in json.loads(file.read_bytes())]

    def _path(self, suffix: str, *ingredients: Any) -> Path:
        name = hashlib.sha256(json.dumps(ingredients, default=repr).encode()).hexdigest()[:32]
        return self._folder / f"{name}{suffix}"

    def _has(self, table: Path) -> bool:
        report = table.with_suffix(".json")
        if not (
            table.is_file()
            and report.is_file()
            and (modified := report.stat().st_mtime) >= self._stale_before
        ):
            return False
        if not (images := self._images):
            return True
        columns = datasets.Dataset.from_file(str(table)).data["image_ids"].chunks
        keys = (key for column in columns for key in keys_in(column.flatten().to_pylist()))
        return all(images.is_unchanged(key, since=modified) for key in keys)

    def _make(self, source: Source, table: Path) -> None:
        scratch = atomic.staging(self._folder, table.name)
        report = Report(name=source.name, skips_bad_records=self._config.skip_bad_rows)
        workers = self._config.preprocessing_num_workers or 1
        examples = encode_all(self._encoder, source.records(self._encoder.by_line), report, workers)
        try:
            with pyarrow.ipc.new_stream(str(scratch), SCHEMA) as writer:
                while batch := list(itertools.islice(examples, _EXAMPLES_PER_WRITE)):
                    writer.write_batch(to_batch(batch))
                    report.digest = digest(batch, report.digest)
            report.require_examples()
            atomic.publish(scratch, table)
            atomic.write(table.with_suffix(".json"), report.model_dump_json())
        finally:
            scratch.unlink(missing_ok=True)


def _make_once(file: Path, exists: Callable[[], bool], make: Callable[[], object]) -> None:
    """The first process to come makes the file. The others wait here, where no time limit runs."""
    try:
        if not exists():
            with FileLock(file.with_suffix(".lock")):
                if not exists():
                    make()
    except OSError as error:
        raise UsageError(f"Cannot write the data cache: {error}. Set --cache_dir.") from None


def _describe(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # These two are leftovers of the last call, and the next one sets its own.
        backend.no_truncation()
        backend.no_padding()
        vocabulary = hashlib.sha256(backend.to_str().encode()).hexdigest()
    else:
        vocabulary = Hasher.hash(tokenizer)
    switches = [tokenizer.split_special_tokens, compat.sanitizes_control_tokens(tokenizer)]
    return [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, switches]


def _code_version() -> list[str]:
    """Hashes this package's code, so that examples cached before a fix cannot hide that fix."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return [hashlib.sha256(code).hexdigest(), transformers.__version__]
