"""Reads and writes settings as YAML or JSON, including the `llmtune.yaml` that a run saves."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from llmtune.core import limits
from llmtune.core.file_names import MANIFEST
from llmtune.core.upgrade import FORMAT_VERSION
from llmtune.core.upgrade.settings import upgrade_settings
from llmtune.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries these folders inside the package; a checkout has them at the top.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1] / "templates"
SAMPLES = _PACKAGE / "samples" if (_PACKAGE / "samples").is_dir() else _PACKAGE.parents[1] / "examples/data"


class _StrictLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _load_yaml(file: BinaryIO, is_text: Callable[[str], bool]) -> Any:
    """Keeps a text as it is spelt, and reads 010 as ten. YAML 1.1 would make 1.1 of 1.10, and 8 of 010."""
    loader = _StrictLoader(file)
    root = loader.get_single_node()
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if not (isinstance(key, yaml.ScalarNode) and isinstance(node, yaml.ScalarNode)):
                continue
            if node.tag.endswith((":int", ":float", ":bool", ":timestamp")) and is_text(key.value):
                node.tag = loader.DEFAULT_SCALAR_TAG
            elif node.tag.endswith(":int") and re.fullmatch(r"0\d+", node.value):
                node.value = str(int(node.value))
    return root and loader.construct_document(root)


def read_settings(path: Path, is_text: Callable[[str], bool] = lambda _: False) -> dict[str, Any]:
    settings = read_mapping(path, is_text)
    version = settings.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format version {version}, and this llmtune reads up to version "
            f"{FORMAT_VERSION}. Upgrade llmtune."
        )
    return upgrade_settings(settings, version)


def as_manifest(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **settings}, sort_keys=False, allow_unicode=True)


def is_run(folder: Path) -> bool:
    """Tells whether llmtune wrote this folder. A user's own llmtune.yaml has no format version."""
    return (folder / MANIFEST).is_file() and "format_version" in read_mapping(folder / MANIFEST)


def read_mapping(path: Path, is_text: Callable[[str], bool] = lambda _: False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            settings = json.load(file) if path.suffix == ".json" else _load_yaml(file, is_text)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot parse {path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} {limits.TOO_DEEP}") from None
    if excess := limits.excess(settings):
        raise UsageError(f"{path} {excess}")
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold settings, one `key: value` to a line.")
    return settings
