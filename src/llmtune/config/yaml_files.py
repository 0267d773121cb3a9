"""Reads and writes settings as YAML or JSON, including the `llmtune.yaml` that a run saves."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from llmtune.errors import UsageError

MANIFEST = "llmtune.yaml"
EXPORT_RECORD = "llmtune_export.json"
RESULTS = "train_results.json"  # written last, so it marks a run as finished
FORMAT_VERSION = 2

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1] / "templates"


class _StrictLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_mapping(path)
    version = settings.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format version {version}, and this llmtune reads up to version "
            f"{FORMAT_VERSION}. Upgrade llmtune."
        )
    return settings


def as_manifest(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **settings}, sort_keys=False, allow_unicode=True)


def is_run(folder: Path) -> bool:
    """Tells whether llmtune wrote this folder. A user's own llmtune.yaml has no format version."""
    return (folder / MANIFEST).is_file() and "format_version" in read_mapping(folder / MANIFEST)


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            settings = json.load(file) if path.suffix == ".json" else yaml.load(file, _StrictLoader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot parse {path}: {error}") from None
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold settings, one `key: value` to a line.")
    return settings
