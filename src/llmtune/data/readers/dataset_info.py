"""Reads the dataset_info.json in which LLaMA-Factory names its data sets."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmtune.core.config.yaml_files import read_mapping
from llmtune.data.formats.columns import Naming
from llmtune.data.formats.layouts import SYSTEM_COLUMNS, TOOL_COLUMNS
from llmtune.data.readers.records import plain_name
from llmtune.errors import UsageError

FILE, DEFAULT_FOLDER = "dataset_info.json", "data"
_COLUMNS = {"query": "context", "kto_tag": "label"} | {
    name: name
    for name in (
        "prompt",
        "response",
        "history",
        "messages",
        "system",
        "tools",
        "chosen",
        "rejected",
        "images",
    )
}
_KEY_TAGS = {"role_tag": "role", "content_tag": "content"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}
_READ = {
    "file_name",
    "hf_hub_url",
    "ms_hub_url",
    "subset",
    "split",
    "folder",
    "num_samples",
    "columns",
    "tags",
}
# The records show their own layout, and the other keys name mirrors of `file_name` or `hf_hub_url`.
_NOT_NEEDED = {"formatting", "ranking", "file_sha1", "om_hub_url"}


@dataclass(frozen=True)
class Entry:
    location: str
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    samples: int | None = None
    naming: Naming = field(default_factory=Naming)
    is_on_modelscope: bool = False


def registered(folder: str) -> dict[str, Any]:
    return read_mapping(Path(folder, FILE)) if Path(folder, FILE).is_file() else {}


def read_entry(name: str, folder: str, prefers_modelscope: bool = False) -> Entry:
    entry, where = registered(folder)[name], f"{name} in {Path(folder, FILE)}"
    if not isinstance(entry, dict) or not all(
        isinstance(entry.get(key, {}), dict) for key in ("columns", "tags")
    ):
        raise UsageError(f"{where} must be an object, as must its columns and tags.")
    columns, tags = (
        {key: value for key, value in entry.get(part, {}).items() if value} for part in ("columns", "tags")
    )
    unknown = [
        *(entry.keys() - _READ - _NOT_NEEDED),
        *(f"columns.{key}" for key in columns.keys() - _COLUMNS.keys()),
        *(f"tags.{key}" for key in tags.keys() - _KEY_TAGS.keys() - _ROLE_TAGS.keys()),
    ]
    if unknown:
        raise UsageError(f"{where} has the key {min(unknown)}, which is not supported.")
    location = entry.get("hf_hub_url") or (entry.get("file_name") and str(Path(folder, entry["file_name"])))
    if is_on_modelscope := bool(entry.get("ms_hub_url") and (prefers_modelscope or not location)):
        location = entry["ms_hub_url"]
    if not location:
        raise UsageError(f"{where} needs file_name, hf_hub_url or ms_hub_url.")
    if (records := entry.get("num_samples")) is not None and (not isinstance(records, int) or records < 1):
        raise UsageError(f"num_samples of {where} must be a positive number.")
    naming = Naming(
        {_COLUMNS[key]: plain_name(column) for key, column in columns.items()},
        {tags[key]: standard for key, standard in _KEY_TAGS.items() if key in tags},
        {tags[key]: standard for key, standard in _ROLE_TAGS.items() if key in tags},
        hidden=_unread(columns),
    )
    return Entry(
        location,
        entry.get("subset"),
        entry.get("split"),
        entry.get("folder"),
        records,
        naming,
        is_on_modelscope,
    )


def _unread(columns: dict[str, str]) -> tuple[str, ...]:
    """Lists the optional columns that LLaMA-Factory reads only where an entry names them."""
    return ("context", "history", *SYSTEM_COLUMNS, *TOOL_COLUMNS, *(["input"] if "prompt" in columns else []))
