"""Downloads models and data sets from ModelScope, through its own client."""

import json
import os
from pathlib import Path

from huggingface_hub import is_offline_mode

from llmtune.errors import UsageError, first_line

BRANCH = "master"
_LARGEST_LISTING = 100_000  # bytes
_LEFT_OUT = {
    "model": ["*.gguf", "*.onnx", "*.onnx_data", "*.pth", "*.h5", "*.msgpack"],
    "dataset": ["dataset_infos.json"],
}


def is_chosen(hub: str | None) -> bool:
    return (
        hub == "modelscope" if hub else os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y")
    )


def download(name: str, kind: str, revision: str | None, cache_dir: str | None) -> Path:
    """Returns the folder of a `kind` of repository: a model or a dataset."""
    try:
        from modelscope_hub import HubApi
    except ImportError:
        raise UsageError("ModelScope needs its client: pip install modelscope-hub") from None
    try:
        return HubApi().download_repo(
            name,
            kind,
            revision=revision or BRANCH,
            cache_dir=cache_dir and Path(cache_dir, "modelscope"),
            ignore_patterns=_LEFT_OUT[kind],
            local_files_only=is_offline_mode(),
        )
    except Exception as error:  # the client and requests share no base class
        raise UsageError(
            f"{name} is not a file or folder here, and ModelScope does not give it: "
            f"{first_line(error).rstrip('.')}. "
            "If it is private, set MODELSCOPE_API_TOKEN."
        ) from None


def listed_splits(folder: Path, name: str, subset: str | None) -> dict[str, Path]:
    """Returns each split's file, if the data set lists those in NAME.json, as ModelScope's older ones do."""
    listing = folder / f"{name.rpartition('/')[2]}.json"
    if not listing.is_file() or listing.stat().st_size > _LARGEST_LISTING:
        return {}
    try:
        subsets = {
            subset: {split: folder / files["meta"] for split, files in splits.items()}
            for subset, splits in json.loads(listing.read_bytes()).items()
        }
    except (ValueError, AttributeError, KeyError, TypeError):  # it is the data itself
        return {}
    if not (found := subsets.get(subset or (min(subsets) if len(subsets) == 1 else "default"))):
        raise UsageError(f"{name} has the subsets {', '.join(subsets)}. Name one, as in NAME:SUBSET.")
    if not all(file.resolve().is_relative_to(folder.resolve()) and file.is_file() for file in found.values()):
        raise UsageError(
            f"{listing.name} lists files that are not in the repository {name}. Download them first."
        )
    return found
