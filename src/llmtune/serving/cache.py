"""Keeps the merged or converted copy of a run that is served, so that the next start need not make it."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from llmtune import digests
from llmtune.config.command_options import ExportConfig
from llmtune.config.yaml_files import FORMAT_VERSION
from llmtune.exporting import folder
from llmtune.models.loading.source import ModelSource

logger = logging.getLogger(__name__)

_RECORD = ".source.json"
_COPIES_KEPT = 3  # each is as large as the model
_FREE_SETTINGS = {"model_name_or_path", "export_dir", "cache_dir", "hub_token"}


def cached_export(source: ModelSource, config: ExportConfig, save: Callable[[Path], object]) -> Path:
    """Returns the folder that `save` fills, now or at an earlier start with the same files and settings."""
    cache = Path(config.cache_dir or HF_HOME).resolve() / "llmtune" / "served"
    cache.mkdir(parents=True, exist_ok=True)
    record = json.dumps(_identity(source, config), default=str)
    entry = cache / digests.of_text(record)
    with FileLock(cache / ".lock"):
        if (entry / _RECORD).exists():
            logger.info("Using the copy that an earlier start made, in %s.", entry)
            entry.touch()
            return entry
        for unfinished in cache.glob(".*.partial"):  # of a start that was killed
            shutil.rmtree(unfinished)
        logger.info("Making a copy that a server can load, once, in %s.", entry)
        with folder.staged(entry) as staged:
            save(staged)
            (staged / _RECORD).write_text(record)
        entries = sorted(
            (path.parent for path in cache.glob(f"*/{_RECORD}")), key=lambda path: path.stat().st_mtime
        )
        for unused in entries[:-_COPIES_KEPT]:
            shutil.rmtree(unused)
    return entry


def _identity(source: ModelSource, config: ExportConfig) -> list[object]:
    """A model of the Hub is known by its commit, and a local one by the sizes and times of its files."""
    places = [*filter(None, [source.origin]), *(adapter.at for adapter in source.adapters)]
    folders = [Path(name) for name in (*(at.name for at in places), config.tokenizer_name_or_path) if name]
    files = [file for path in folders for file in sorted(path.glob("*")) if file.is_file()]
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    settings = {name: value for name, value in config if name not in _FREE_SETTINGS}
    return [FORMAT_VERSION, places, stamps, settings]
