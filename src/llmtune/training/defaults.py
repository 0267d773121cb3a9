"""Chooses the defaults that depend on the model or on the run's length. A resumed run keeps those it had."""

from typing import Any

from llmtune.config.options import Config
from llmtune.runs import checkpoints
from llmtune.training.migrations import read_defaults

_WARMUP_PARTS = 10
_SCHEDULES_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")


def recorded_defaults(config: Config) -> dict[str, Any]:
    """Returns the defaults of the run that this one would resume, if there is one."""
    if not (folder := config.resumed_run()):
        return {}
    saved = checkpoints.whole_checkpoints(folder)
    try:
        return read_defaults(saved[-1] if saved else checkpoints.read_checkpoint(folder))
    except checkpoints.Incomplete:  # which is reported when the checkpoint is chosen
        return {}


def warmup_steps(config: Config, steps: int) -> int:
    """Rounds down, because the first step of a warm-up has a rate of 0, and a short run cannot spare it."""
    has_own_schedule = "scheduler" in config.trainer.get("deepspeed", {})
    if has_own_schedule or config.trainer.get("lr_scheduler_type") in _SCHEDULES_WITHOUT_WARMUP:
        return 0
    return steps // _WARMUP_PARTS
