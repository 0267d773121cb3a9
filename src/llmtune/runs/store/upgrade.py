"""Reads llmtune's own state from a checkpoint of any released format, and returns it in today's form."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file

from llmtune.core.config.yaml_files import read_settings, unrecorded_before_3
from llmtune.core.file_names import MANIFEST
from llmtune.runs.store.checkpoints import OBJECTIVE, Checkpoint


def read_progress(checkpoint: Checkpoint) -> dict[str, Any]:
    progress = dict(checkpoint.progress)
    if "units" in (sums := progress.get("interval", {}).get("sums", {})):
        sums["count"] = sums.pop("units")
    if checkpoint.format_version == 1:
        return _from_version_1(progress)
    if (file := checkpoint.path / OBJECTIVE).is_file():
        progress["objective"] = progress["objective"] | load_file(file)
    return progress


def read_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Up to version 2, a run did not say which of its settings were defaults."""
    if checkpoint.format_version >= 3:
        return checkpoint.defaults
    settings = read_settings(checkpoint.path / MANIFEST)
    changed = ("learning_rate", "max_new_tokens", *unrecorded_before_3(settings))
    return {name: settings[name] for name in changed if name in settings}


def read_identity(checkpoint: Checkpoint) -> dict[str, Any]:
    identity = {"quantize_experts": False} | checkpoint.identity  # which is older than the flag
    unrecorded = unrecorded_before_3(identity) if checkpoint.format_version < 3 else {}
    return identity | {name: value for name, value in unrecorded.items() if identity.get(name) is None}


def _from_version_1(progress: dict[str, Any]) -> dict[str, Any]:
    """That format has one JSON object, `stage`, with either the report's pair scores or a whole rollout."""
    stage = dict(progress.pop("stage"))
    if "rollout" in stage:
        stage |= {"metrics": stage.pop("figures"), **_rollout_tensors(stage.pop("rollout"))}
        return progress | {"objective": stage}
    scores = {name: stage.get(name, []) for name in ("trained", "held_out")}
    return progress | {"objective": {}, "pair_scores": scores | {"evaluated_at": stage.get("at")}}


def _rollout_tensors(groups: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    if not groups:
        return {}
    sequences, extras = (
        [each for group in groups for each in group["sequences"]],
        [each["extras"] for each in groups],
    )
    if "per_token" in extras[0]:  # ppo
        table = torch.tensor([token for each in extras for token in each["per_token"]])
        columns = dict(
            zip(("old_logprobs", "old_values", "advantages", "returns"), table.unbind(1), strict=True)
        )
    else:
        names = {
            "advantages": "advantage",
            "weights": "weight",
            "old_logprobs": "sampled",
            "ref_logprobs": "reference",
        }
        completions = [completion for each in extras for completion in each["answers"]]
        columns = {
            new: torch.tensor([x for each in completions for x in each[old]]) for new, old in names.items()
        }
    return columns | {
        "indices": torch.tensor([group["row"] for group in groups]),
        "group_sizes": torch.tensor([len(group["sequences"]) for group in groups]),
        "lengths": torch.tensor([len(each["ids"]) for each in sequences]),
        "ids": torch.tensor([token for each in sequences for token in each["ids"]]),
        "loss_mask": torch.tensor([flag for each in sequences for flag in each["trained"]]),
    }
