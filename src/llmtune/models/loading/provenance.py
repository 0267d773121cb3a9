"""Records the files that a run was saved with and trained on, and notices when one of them has changed."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from llmtune.core import digests
from llmtune.core.config.model_options import ModelOptions
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import DIGESTS, KEPT_BASE
from llmtune.errors import UsageError
from llmtune.models.loading.lineage import Adapter
from llmtune.models.loading.locations import Location, fingerprint, read_json

logger = logging.getLogger(__name__)

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")
_TRUSTED_FROM = 2**30  # a larger file is read only if its size or its time has changed

Stamps = dict[str, dict[str, Any]]  # by the file's name


def stamp_base(base: Location, options: ModelOptions) -> Stamps:
    """A model of the Hub needs no record, because a run names its commit."""
    return {} if base.revision else _stamp(Path(base.name), ("config.json", *_WEIGHTS), _cache(options))


def first_model(
    parent: Location | None, base: Location | None, options: ModelOptions
) -> dict[str, Any] | None:
    """Describes the model that a chain of runs began with, so that finding it needs none of those runs."""
    if not (parent and base) or getattr(options, "train_from_scratch", False):
        return None
    if inherited := read_json(parent, DIGESTS, options).get("first_model"):
        return inherited
    first = parent if Path(base.name).name == KEPT_BASE else base
    return {"name": first.name, "revision": first.revision, "fingerprint": fingerprint(first)}


def recorded_first_model(run: Location, options: ModelOptions) -> Location | None:
    if not (record := read_json(run, DIGESTS, options).get("first_model")):
        return None
    first = Location(record["name"], record["revision"])
    if fingerprint(first) != record["fingerprint"]:
        raise UsageError(f"{run.name} began from {first.name}, which has changed since or is gone.")
    return first


def write_record(
    folder: Path, base: Stamps, written: Mapping[str, str], first_model: Mapping[str, Any] | None
) -> None:
    """The files in `written` have their digests already."""
    weights = _stamp(folder, _WEIGHTS, known=written)
    record: dict[str, Any] = {"base": base, "weights": weights, "tokenizer": _stamp(folder, _TOKENIZER)}
    record |= {"files": sorted(path.name for path in folder.iterdir()), "first_model": first_model}
    (folder / DIGESTS).write_text(json.dumps(record, indent=2) + "\n")


def weight_digests(folder: Path) -> dict[str, str]:
    """Returns the digests that `write_record` took of this folder's weights."""
    return {name: stamp["digest"] for name, stamp in read_mapping(folder / DIGESTS)["weights"].items()}


def changed_base_file(saved: Path, base: Path, options: ModelOptions) -> Path | None:
    """Returns a file of the base that differs from what the weights in `saved` were trained on."""
    stamps = read_mapping(saved / DIGESTS).get("base", {}) if (saved / DIGESTS).is_file() else {}
    return base / name if (name := _changed(base, stamps, _cache(options))) else None


def tokenizer_digests(at: Location | None) -> list[str]:
    return [stamp["digest"] for stamp in _stamp(Path(at.name), _TOKENIZER).values()] if at else []


def require_unchanged(
    base: Location, adapters: Sequence[Adapter], options: ModelOptions, is_reward_model: bool
) -> None:
    for at in (base, *(adapter.at for adapter in adapters)):
        if not (file := Path(at.name, DIGESTS)).is_file():
            continue
        record, remedy = read_mapping(file), f"Restore it, or delete {file} to go on with it as it is."
        # Whatever loads the weights says best what a missing file means.
        if (name := _changed(file.parent, record.get("weights", {}))) and (file.parent / name).exists():
            raise UsageError(f"{file.parent / name} is damaged, or has changed since it was saved. {remedy}")
        if name := _changed(file.parent, record.get("tokenizer", {})):
            problem = f"{file.parent / name} has changed since training, so the model may read other tokens"
            if is_reward_model:
                raise UsageError(f"{problem} than it learned to score. {remedy}")
            logger.warning("%s than it was trained on.", problem)
        if not base.revision and (changed := changed_base_file(file.parent, Path(base.name), options)):
            problem = f"{changed} is not the file that {at.name} was trained on."
            if not options.adapter_name_or_path:  # else the user chose this base for it
                raise UsageError(f"{problem} {remedy}")
            logger.warning("%s", problem)


def _cache(options: ModelOptions) -> Path:
    return Path(options.cache_dir or HF_HOME, "llmtune", "digests")


def _stamp(
    folder: Path, patterns: Iterable[str], cache: Path | None = None, known: Mapping[str, str] = {}
) -> Stamps:
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    unread = [file for file in files if file.name not in known]
    found = {
        **known,
        **dict(zip((file.name for file in unread), digests.of_files(unread, cache), strict=True)),
    }
    return {file.name: _status(file) | {"digest": found[file.name]} for file in files}


def _status(file: Path) -> dict[str, Any]:
    return {"bytes": file.stat().st_size, "modified_ns": file.stat().st_mtime_ns}


def _changed(folder: Path, stamps: Mapping[str, Mapping[str, Any]], cache: Path | None = None) -> str | None:
    if gone := [name for name in stamps if not (folder / name).is_file()]:
        return gone[0]
    doubted = {
        name: stamp["digest"]
        for name, stamp in stamps.items()
        if stamp["bytes"] < _TRUSTED_FROM or not _status(folder / name).items() <= stamp.items()
    }
    return next(iter(digests.changed(folder, doubted, cache)), None)
