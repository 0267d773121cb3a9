"""Tells a reward model by its files, as `models/loading/heads.py` does, but without torch."""

import pickletools
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import REWARD_HEAD, TRAINER_STATE
from llmtune.errors import UsageError


def is_reward_model(files: Sequence[Path]) -> bool:
    if "SequenceClassification" in str(_field(files, "config.json", "architectures")):
        return True
    matches = (REWARD_HEAD.fullmatch(name) for file in files for name in _tensor_names(file))
    has_head = any(match and match[1] == "weight" for match in matches)
    # A PPO policy has its critic's head, and only its log tells it apart.
    return has_head and not any("reward" in step for step in _field(files, TRAINER_STATE, "log_history"))


def _field(files: Sequence[Path], name: str, key: str) -> Any:
    with suppress(UsageError):
        return next((read_mapping(file).get(key) or [] for file in files if file.name == name), [])
    return []


def _tensor_names(file: Path) -> list[str]:
    """Reads no weights. A pickle is not run: its strings include the names."""
    with suppress(OSError, ValueError, SafetensorError, zipfile.BadZipFile, StopIteration):
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as weights:
                return list(weights.keys())
        if file.suffix == ".bin":
            with zipfile.ZipFile(file) as archive:
                pickle = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
            return [value for _, value, _ in pickletools.genops(pickle) if isinstance(value, str)]
    return []
