"""Finds out what an earlier release did with a run's model, where the run does not say."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llmtune.core.config.yaml_files import read_mapping, read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)


def began_without_towers(run: Path | None) -> bool:
    """Version 1 loaded only the language model of some multimodal ones, and its runs must go on so.

    Every run on a whole multimodal model saves `freeze_vision_tower`.
    """
    return run is not None and "freeze_vision_tower" not in read_settings(run / MANIFEST)


def targets_with_experts(run: Path | None) -> list[str]:
    """Returns the `target_modules` of the run's adapter, if it also has `target_parameters`.

    Version 1 let peft extend such targets to the fused experts, and the optimizer's state then has those.
    """
    for file in sorted(run.glob("**/adapter_config.json")) if run else ():
        with suppress(UsageError):  # a damaged checkpoint is skipped, with a warning, when one is chosen
            adapter = read_mapping(file)
            return adapter["target_modules"] if adapter.get("target_parameters") else []
    return []


def continued_its_adapter(run: Path | None) -> bool:
    """Versions 1 and 2 trained an adapter on the experts further, where a new one now goes on top of it."""
    return run is not None and "lora_rank" not in read_settings(run / MANIFEST)


def require_same_parent(run: Path, parent: str, fingerprint: Callable[[], str]) -> None:
    """Versions 1 and 2 name only a parent's path. Their checkpoints tell whether it holds the same model."""
    if not Path(parent).exists():  # a model of the Hub has its revision, and opening one that is gone fails
        return
    for file in [run / "checkpoint.json", *sorted(run.glob("checkpoint-*/checkpoint.json"))]:
        try:
            recorded = json.loads(file.read_bytes())["identity"]["model_name_or_path"]
        except (OSError, ValueError, KeyError):
            continue
        if recorded != fingerprint():
            raise UsageError(
                f"{run} began from {parent}, which has changed since. Give --compare the base's name."
            )
        return
    logger.warning("%s has no checkpoint to show that %s is still the model that it began from.", run, parent)
