"""Declares how llmtune treats the flags of `transformers.TrainingArguments`."""

import dataclasses
import enum
import functools
import typing
from typing import Any

from llmtune.core.config.declaration import Resume
from llmtune.core.config.types import comma_list
from llmtune.core.config.values import convert
from llmtune.errors import UsageError, did_you_mean

# These decide the result. A resumed run must keep them, unless they are marked otherwise.
RESUME_CRITICAL: dict[str, Resume | None] = {
    **dict.fromkeys(("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")),
    **dict.fromkeys(("optim", "optim_args", "optim_target_modules", "weight_decay", "max_grad_norm")),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon", "bf16", "fp16", "neftune_noise_alpha")),
    **dict.fromkeys(("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last")),
    **dict.fromkeys(("metric_for_best_model", "greater_is_better")),
    **dict.fromkeys(("max_steps", "num_train_epochs"), Resume.ADJUSTABLE),
}
NEVER_SAVED = ("resume_from_checkpoint", "local_rank")
# Older releases of transformers call these gradient_checkpointing, which is read as the newer name.
CHECKPOINTING = {"activation_checkpointing": bool, "activation_checkpointing_kwargs": dict[str, Any] | None}

_NO_LOGITS = "evaluation sums its metrics as it goes, and keeps no logits"
_NO_COLUMNS = "llmtune builds its own batches from the records"
_ONE_UPLOAD = "a run is uploaded once, when it is finished"

# Flag -> (the values that describe what llmtune does anyway, why any other is refused).
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "accelerator_config": ((), _NO_COLUMNS),
    "average_tokens_across_devices": ((True,), "the loss is always averaged over all processes"),
    "batch_eval_metrics": ((False,), _NO_LOGITS),
    "bf16_full_eval": ((False,), "evaluation uses the precision of training"),
    "dataloader_in_order": ((True,), "every process must read the same steps in the same order"),
    "do_predict": ((False,), "`llmtune predict` makes predictions"),
    "do_train": ((True,), "a stage always trains; `llmtune check` is the dry run"),
    "enable_jit_checkpoint": ((True,), "a run always saves on SIGTERM"),
    "eval_accumulation_steps": ((), _NO_LOGITS),
    "eval_do_concat_batches": ((True,), _NO_LOGITS),
    "eval_use_gather_object": ((False,), _NO_LOGITS),
    "fp16_full_eval": ((False,), "evaluation uses the precision of training"),
    "hub_always_push": ((False,), _ONE_UPLOAD),
    "hub_strategy": (("end",), _ONE_UPLOAD),
    "include_for_metrics": (([],), _NO_LOGITS),
    "label_names": ((), _NO_COLUMNS),
    "length_column_name": (("length",), _NO_COLUMNS),
    "liger_kernel_config": ((), "llmtune uses each of Liger's operators that passes its start-up comparison"),
    "parallelism_config": ((), "use --sequence_parallel_size, --deepspeed or --fsdp"),
    "prediction_loss_only": ((False,), _NO_LOGITS),
    "remove_unused_columns": ((False, True), _NO_COLUMNS),
    "use_cache": ((False,), "training has no use for a key-value cache"),
}

_CHOICES = {
    "include_num_input_tokens_seen": ["no", "all", "non_padding"],
    "log_level": ["passive", "debug", "info", "warning", "error", "critical"],
    "log_level_replica": ["passive", "debug", "info", "warning", "error", "critical"],
    "train_sampling_strategy": ["random", "sequential", "group_by_length"],
}
_SWITCH_WORDS = {"true": "all", "false": "no"}
_POSITIVE = {
    "gradient_accumulation_steps",
    "num_train_epochs",
    "per_device_eval_batch_size",
    "per_device_train_batch_size",
}
_NOT_NEGATIVE = {"eval_steps", "learning_rate", "logging_steps", "save_steps", "seed", "weight_decay"}


@functools.cache
def flag_types() -> dict[str, Any]:
    from transformers import TrainingArguments  # imports torch, which `--help` must not

    fields = dataclasses.fields(TrainingArguments)
    return {field.name: field.type for field in fields if field.init} | CHECKPOINTING


def examples_per_process(flags: dict[str, Any]) -> int:
    return flags.get("per_device_train_batch_size", 8) * flags.get("gradient_accumulation_steps", 1)


def parse_trainer_flag(name: str, value: Any) -> Any:
    annotation = flag_types()[name]
    if name in ("report_to", "label_names", "include_for_metrics"):
        value = comma_list(value)
    if name == "include_num_input_tokens_seen":
        value = _SWITCH_WORDS.get(str(value).lower(), value)
    if name in ("resume_from_checkpoint", "fsdp") and str(value).lower() in _SWITCH_WORDS:
        return str(value).lower() == "true"

    if choices := choices_of(name):
        # YAML reads a bare `no` as false.
        value = "no" if value is False else str(getattr(value, "value", value)).lower()
        if value not in choices:
            hint = did_you_mean(str(value), choices) or f" Choose from: {', '.join(choices)}."
            raise UsageError(f"--{name} cannot be {value!r}.{hint}")
    else:
        value = convert(name, value, annotation)

    if name in _FIXED and value not in _FIXED[name][0]:
        raise UsageError(f"--{name} is not supported: {_FIXED[name][1]}.")
    if name in _POSITIVE and value <= 0:
        raise UsageError(f"--{name} must be positive, not {value}.")
    if name in _NOT_NEGATIVE and value < 0:
        raise UsageError(f"--{name} must be positive or 0, not {value}.")
    if name == "optim" and ("lomo" in value or value.endswith("_layerwise")):
        raise UsageError(
            f"--optim {value} is not supported: it updates weights in the backward pass, before a step's "
            "gradient is whole."
        )
    if name == "max_steps" and value == 0:
        raise UsageError("--max_steps must be positive, or -1 to go by --num_train_epochs.")
    return value


def is_fixed(name: str) -> bool:
    """Tells whether llmtune refuses every value that would change something."""
    return name in _FIXED


def choices_of(name: str) -> list[str]:
    for member in typing.get_args(flag_types()[name]):
        if isinstance(member, enum.EnumType):
            return [choice.value for choice in member]  # type: ignore[var-annotated]
    return _CHOICES.get(name, [])
