"""Tells which files in a run directory are llmtune's. It needs no torch, so that the web app can ask."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from llmtune.core import atomic
from llmtune.core import file_names as names
from llmtune.core.config.yaml_files import is_run, read_mapping

WEIGHTS = ("adapter_model.safetensors", "model.safetensors", "model-*-of-*.safetensors")
_CHECKPOINTS = "checkpoint-[0-9]*"
# An upload sends these: no checkpoint, and nothing that quotes the data.
_SHAREABLE = (
    names.RESULTS,
    *WEIGHTS,
    *("model.safetensors.index.json", "config.json", "generation_config.json", "adapter_config.json"),
    *(names.VALUE_HEAD, names.HYPERNET, names.KEPT_BASE, "README.md", names.TRAINER_STATE, names.PLOT),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates", *names.PROCESSOR_FILES),
    names.DIGESTS,
)
_PRIVATE = (
    *(names.CRITIC, names.PREFIX_ENCODER, _CHECKPOINTS, names.SAMPLES, names.REPORT, names.ROLLOUTS),
    *(names.METRICS, names.WARNINGS, names.SENT_ADAPTERS, names.FINAL, names.PARENTS),
    names.JACKKNIFE,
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


def delete(run: Path) -> None:
    """Removes a run, and leaves any file that llmtune did not write."""
    if is_run(run):  # else it failed before it wrote anything, and a README.md here is the user's
        for path in [*find(run, [names.EVALUATIONS, names.REPLACED, names.CHILDREN]), *written(run)]:
            atomic.remove(path)
    for scratch in run.glob(atomic.SCRATCH):
        shutil.rmtree(scratch)
    for folder in [*run.glob("runs/*/"), run / "runs", run]:
        with suppress(OSError):  # it is not empty
            folder.rmdir()
