"""Upgrades a checkpoint: its record, its rollout and its random state."""

import json
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.core.upgrade.metrics import metrics_upgrade
from llmtune.core.upgrade.settings import current_metric_name, unrecorded_defaults, with_current_names

_CHANGED_DEFAULTS = ("learning_rate", "max_new_tokens", "lora_expert_rank", "ppo_lambda")
_PPO_COLUMNS = ("old_logprobs", "old_values", "advantages", "returns")
_GRPO_COLUMNS = {
    "advantage": "advantages",
    "weight": "weights",
    "sampled": "old_logprobs",
    "reference": "ref_logprobs",
}


def upgrade_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrades the content of the checkpoint.json in `folder`."""
    version = record.get("format_version", 1)
    if version >= 3:
        return record
    if version == 1:
        record = record | {"progress": _progress_of_version_1(record["progress"])}
    run = read_settings(folder / MANIFEST)
    changed_defaults = (*_CHANGED_DEFAULTS, *unrecorded_defaults(run))
    return record | {
        "identity": _identity(record["identity"], run),
        "progress": _progress(record["progress"], run, folder),
        "adjustable": ["dataset", "eval_dataset"],
        "defaults": {name: run[name] for name in changed_defaults if name in run},
    }


def describe_changed_data(flag: str) -> str:
    """A checkpoint has a digest of its examples and none of its files, so the causes look alike."""
    return (
        f"--{flag} gives other examples than before. An earlier release saved this checkpoint, and this one "
        "reads some records differently, so the files may be untouched. `llmtune check` shows today's "
        "examples, and only that release can finish the run on the old ones."
    )


def damaged_without_digests(folder: Path, names: Iterable[str]) -> list[str]:
    """Checks what can be checked of files without a digest. torch's archives have their own checksums."""
    return [name for name in names if not _opens(folder / name)]


def device_random_state(stored: Tensor | list[Tensor], device: torch.device) -> Tensor:
    """Version 1 has a list, of every device's state."""
    return stored[device.index] if isinstance(stored, list) else stored


def _identity(stored: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    identity = with_current_names(stored, run)
    identity["sharding"] = re.sub(r"(-[123])? on \d+ processes$", "", identity["sharding"])
    implied = unrecorded_defaults(identity) | {"quantize_experts": False}
    implied |= {"interleave_by": "examples", "deduplicate": False}
    implied |= {name: run[name] for name in run.keys() & {"lora_expert_rank"}}
    return identity | {name: value for name, value in implied.items() if identity.get(name) is None}


def _progress(stored: Mapping[str, Any], run: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    progress, upgrade_metrics = dict(stored), metrics_upgrade(folder)
    progress["micro_batch_tokens"] = progress.pop("budget")
    if "metrics" in (stage := progress["objective"]):
        stage["metrics"] = upgrade_metrics(stage["metrics"])
    if interval := progress.get("interval"):
        interval["further"] = upgrade_metrics(interval["further"])
        interval["sums"] = sums = upgrade_metrics(interval["sums"])
        if "units" in sums:
            sums["count"] = sums.pop("units")
    if alerts := progress.pop("lookout", None):
        progress["alerts"] = {
            "first": list(map(upgrade_metrics, alerts["first"])),
            "latest": list(map(upgrade_metrics, alerts["latest"])),
            "cleared": [current_metric_name(name, run) for name in alerts["cleared"]],
            "warnings": upgrade_metrics(alerts["warnings"]),
        }
    return progress


def _progress_of_version_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """That format has one JSON object, `stage`, with either the report's pair scores or a whole rollout."""
    progress = dict(stored)
    stage = dict(progress.pop("stage"))
    if "rollout" in stage:
        stage |= {"metrics": stage.pop("figures"), **_rollout_tensors(stage.pop("rollout"))}
        return progress | {"objective": stage}
    scores = {name: stage.get(name, []) for name in ("trained", "held_out")}
    return progress | {"objective": {}, "pair_scores": scores | {"evaluated_at": stage.get("at")}}


def _rollout_tensors(groups: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    if not groups:
        return {}
    sequences = [sequence for group in groups for sequence in group["sequences"]]
    if "per_token" in groups[0]["extras"]:
        table = torch.tensor([token for group in groups for token in group["extras"]["per_token"]])
        columns = dict(zip(_PPO_COLUMNS, table.unbind(1), strict=True))
    else:
        completions = [completion for group in groups for completion in group["extras"]["answers"]]
        columns = {
            new: torch.tensor([value for completion in completions for value in completion[old]])
            for old, new in _GRPO_COLUMNS.items()
        }
    return columns | {
        "indices": torch.tensor([group["row"] for group in groups]),
        "group_sizes": torch.tensor([len(group["sequences"]) for group in groups]),
        "lengths": torch.tensor([len(sequence["ids"]) for sequence in sequences]),
        "ids": torch.tensor([token for sequence in sequences for token in sequence["ids"]]),
        "loss_mask": torch.tensor([flag for sequence in sequences for flag in sequence["trained"]]),
    }


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile):
        return False
    return True
