"""Finds a model's files, on disk or on the Hub."""

import hashlib
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from llmtune.core import compat, digests
from llmtune.core.config.model_options import ModelOptions
from llmtune.core.config.types import parse_json
from llmtune.core.config.yaml_files import is_run, read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.data import modelscope
from llmtune.errors import UsageError, did_you_mean, first_line

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers prefers
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Location:
    """A location is an absolute path, or a Hub name with the commit that was found."""

    name: str
    revision: str | None = None


def hub_access(options: ModelOptions) -> dict[str, Any]:
    return {"cache_dir": options.cache_dir, "token": options.hub_token}


def locate(name: str, revision: str | None, options: ModelOptions) -> Location:
    path = Path(name)
    if path.exists():
        if revision:
            raise UsageError(f"--model_revision has no effect on the local model {name}.")
        if is_run(path):
            read_settings(path / MANIFEST)  # refuses a newer format
        return Location(str(path.resolve()))
    if modelscope.is_chosen(options.hub):
        return Location(str(modelscope.download(name, "model", revision, options.cache_dir).resolve()))
    reason = "the Hub has no model of that name, or cannot be reached"
    if is_offline_mode():
        reason = "it is not in the cache, and HF_HUB_OFFLINE forbids downloads"
    try:
        for file_name in ("config.json", "adapter_config.json", "tokenizer_config.json"):
            if file := find_file(Location(name, revision), file_name, options):
                return Location(name, file.parent.name)  # the cache names a snapshot by its commit
    except (OSError, ValueError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise UsageError(f"{name} is gated. Accept its terms on the Hub, then {_LOG_IN}.") from None
        if isinstance(error.__cause__, RevisionNotFoundError):
            raise UsageError(f"{name} has no branch, tag or commit {revision}.") from None
        reason = f"the Hub does not give it: {first_line(error).rstrip('.')}"
        if isinstance(error.__cause__, RepositoryNotFoundError):
            reason = f"the Hub has no model of that name. If it is private, {_LOG_IN}"
        elif isinstance(error.__cause__ or error, HFValidationError):
            reason = "is no Hub name"
    hint = did_you_mean(name, map(str, path.parent.glob("*")))
    raise UsageError(f"The model {name} is not a folder here, and {reason}.{hint}")


def find_file(at: Location, name: str, options: ModelOptions) -> Path | None:
    if Path(at.name).exists():
        return Path(at.name, name) if Path(at.name, name).is_file() else None
    found = compat.cached_file_or_none(at.name, name, revision=at.revision, **hub_access(options))
    return Path(found) if found else None


def need_file(at: Location, name: str, options: ModelOptions) -> Path:
    if path := find_file(at, name, options):
        return path
    raise UsageError(f"{at.name} lacks the file {name}.")


def read_json(at: Location, name: str, options: ModelOptions) -> dict[str, Any]:
    """Returns the content of a model's JSON file, or an empty dict if there is no such file."""
    path = find_file(at, name, options)
    try:
        return parse_json(path.read_text(encoding="utf-8-sig")) if path else {}
    except ValueError as error:
        raise UsageError(f"Cannot parse {path}: {error}") from None


def run_settings(at: Location, options: ModelOptions) -> dict[str, Any]:
    """Returns a run's settings, or an empty dict if the location is not a run."""
    manifest = find_file(at, MANIFEST, options)
    return read_settings(manifest) if manifest and is_run(manifest.parent) else {}


def weight_files(at: Location, options: ModelOptions) -> list[Path]:
    """Lists the weight files, with their index if they have one."""
    for name in _WEIGHTS:
        if single_file := find_file(at, name, options):
            return [single_file]
        if shards := read_json(at, f"{name}.index.json", options).get("weight_map"):
            names = [*sorted(set(shards.values())), f"{name}.index.json"]
            return [need_file(at, file_name, options) for file_name in names]
    raise UsageError(f"{at.name} has no weights: neither {' nor '.join(_WEIGHTS)}.")


def read_weights(file: Path) -> dict[str, Tensor]:
    """Maps a file of weights into memory. No pickled code runs."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"{file} is damaged, or holds more than weights: {first_line(error)[:80]}") from None


def from_pretrained(
    load: Callable[..., Any], what: str, at: Location, options: ModelOptions, /, **others: Any
) -> Any:
    """Calls one of transformers' `from_pretrained` methods, and turns a failure into a `UsageError`."""
    others |= {"revision": at.revision, "trust_remote_code": options.trust_remote_code, **hub_access(options)}
    try:
        return load(at.name, **others)
    except (
        OSError,
        ValueError,
        KeyError,
        ImportError,
        AttributeError,
        TypeError,
        RecursionError,
        StrictDataclassError,
    ) as error:
        if "allow custom code" in str(error) and not options.trust_remote_code:
            raise UsageError(
                f"{at.name} comes with its own code. To run it, add --trust_remote_code."
            ) from None
        raise UsageError(f"Cannot load the {what} of {at.name}: {first_line(error)}") from error


def fingerprint(*locations: Location) -> str:
    """Hashes samples of the models' files, which tells them apart without reading everything."""
    digest = hashlib.sha256()
    for at in locations:
        for sample in [at.revision.encode()] if at.revision else digests.samples(Path(at.name)):
            digest.update(sample)
    return digest.hexdigest()
