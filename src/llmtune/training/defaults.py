"""Chooses the defaults that depend on the model or on the run's length. A resumed run keeps those it had."""

from contextlib import suppress
from typing import Any

from llmtune.core.config.options import Config
from llmtune.core.config.trainer_flags import examples_per_process
from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.runs.store import checkpoints
from llmtune.training.launch import Launch
from llmtune.training.stage import Stage

_WARMUP_PARTS = 10
_SCHEDULES_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
_LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS = 50, 10


def recorded_defaults(config: Config) -> dict[str, Any]:
    """Returns the defaults of the run that this one would resume, if there is one."""
    checkpoint = _newest_checkpoint(config)
    return checkpoint.defaults if checkpoint else {}


def step_size(launch: Launch) -> int:
    """Counts a step's examples. A run that resumes with the same flags keeps them on any processes."""
    per_process, checkpoint = launch.args.per_device_train_batch_size, _newest_checkpoint(launch.config)
    if checkpoint and examples_per_process(read_settings(checkpoint.path / MANIFEST)) == per_process:
        return checkpoint.identity["step_size"]
    return per_process * launch.processes


def _newest_checkpoint(config: Config) -> checkpoints.Checkpoint | None:
    if folder := config.resumed_run():
        for path in [*(saved.path for saved in reversed(checkpoints.complete_checkpoints(folder))), folder]:
            with suppress(checkpoints.Incomplete):  # damage is reported when one is chosen
                return checkpoints.read_checkpoint(path)
    return None


def chosen_defaults(config: Config, stage: Stage, steps: int) -> dict[str, Any]:
    """Returns today's defaults, for the settings that `config` was not given."""
    chosen = {
        "learning_rate": stage.learning_rate(),
        "warmup_steps": _warmup_steps(config, steps),
        **stage.chosen,
    }
    explicit = config.trainer.keys() | config.model_fields_set
    return {name: value for name, value in chosen.items() if name not in explicit}


def with_options(config: Config, defaults: dict[str, Any]) -> Config:
    """Fills in those of the defaults that are llmtune's own options, where they were not given."""
    names = (defaults.keys() & config.in_effect()) - config.model_fields_set
    return config.replace(**{name: defaults[name] for name in names})


def logging_steps(stage: Stage, steps: int) -> int:
    """Chooses whole rollouts, where the run has any, so that each log has a new one."""
    interval = min(steps // _LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS)
    updates = min(stage.schedule.updates_per_rollout, steps)
    return max(interval // updates, 1) * updates


def _warmup_steps(config: Config, steps: int) -> int:
    """Rounds down, because the first step of a warm-up has a rate of 0, and a short run cannot spare it."""
    has_own_schedule = "scheduler" in config.trainer.get("deepspeed", {})
    if has_own_schedule or config.trainer.get("lr_scheduler_type") in _SCHEDULES_WITHOUT_WARMUP:
        return 0
    return steps // _WARMUP_PARTS
