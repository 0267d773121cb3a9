"""Tells which files in a run directory are llmtune's. It needs no torch, so that the web app can ask."""

import re
from collections.abc import Iterable
from pathlib import Path

from llmtune.core import file_names as names
from llmtune.core.config.yaml_files import read_mapping

WEIGHTS = ("adapter_model.safetensors", "model.safetensors", "model-*-of-*.safetensors")
_CHECKPOINTS = "checkpoint-[0-9]*"
MODEL = (
    *WEIGHTS,
    *("model.safetensors.index.json", "config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates", *names.PROCESSOR_FILES),
)
# An upload sends these: no checkpoint, and nothing that quotes the data.
_SHAREABLE = (
    *(names.RESULTS, *MODEL, names.VALUE_HEAD, names.HYPERNET, names.KEPT_BASE),
    *("README.md", names.TRAINER_STATE, names.PLOT, names.DIGESTS),
)
_PRIVATE = (
    *(names.CRITIC, names.PREFIX_ENCODER, _CHECKPOINTS, names.SAMPLES, names.REPORT, names.ROLLOUTS),
    *(names.METRICS, names.WARNINGS, names.SENT_ADAPTERS, names.FINAL, names.PARENTS),
    *(names.JACKKNIFE, names.TRAINED_RECORDS),
    "runs/*/events.out.tfevents.*",
)


def find(folder: Path, patterns: Iterable[str]) -> list[Path]:
    found = []
    for pattern in patterns:
        found += checkpoint_folders(folder) if pattern == _CHECKPOINTS else sorted(folder.glob(pattern))
    return found


def checkpoint_folders(run: Path) -> list[Path]:
    """Lists the checkpoint folders, but not a user's copies such as checkpoint-500-keep."""
    return [path for path in sorted(run.glob(_CHECKPOINTS)) if re.fullmatch(r"checkpoint-\d+", path.name)]


def shareable(run: Path) -> list[Path]:
    """Lists the files to upload. A model's own code and tokenizer have any names, so they are recorded."""
    recorded = read_mapping(run / names.DIGESTS).get("files", []) if (run / names.DIGESTS).exists() else []
    custom_files = {path for path in run.glob("*") if path.name in recorded} - {*find(run, _PRIVATE)}
    return list(dict.fromkeys([*sorted(custom_files), *find(run, _SHAREABLE), *run.glob(names.MANIFEST)]))


def written(run: Path) -> list[Path]:
    """Lists all that training wrote. The manifest is last, so that a half-cleared folder is still a run."""
    return list(dict.fromkeys([*run.glob(names.RESULTS), *find(run, _PRIVATE), *shareable(run)]))
