"""From flat settings, however they were given, to a checked `Config`."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from llmtune.config.options import GROUPS, Config, LoraOptions
from llmtune.config.spellings import OLD_NAMES, translate
from llmtune.config.trainer_flags import SECRETS, flag_types, parse_trainer_flag
from llmtune.config.values import explain
from llmtune.errors import UsageError, did_you_mean
from llmtune.secrecy import keep_secret

OWN_NAMES = {name for group in GROUPS for name in group.model_fields}


def parse_settings(settings: Mapping[str, Any]) -> Config:
    """A value of None stands for the default, so that a flag can undo a key of a file."""
    own, trainer = {}, {}
    for name, value in settings.items():
        if str(name).replace("-", "_") in SECRETS:
            keep_secret(value)
    for name, value in translate(settings).items():
        if name not in OWN_NAMES and name not in flag_types():
            hint = did_you_mean(name, [*OWN_NAMES, *flag_types(), *OLD_NAMES], prefix="--")
            raise UsageError(f"There is no option --{name}.{hint or ' See `llmtune --help`.'}")
        if value is None:
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if name in OWN_NAMES:
            own[name] = value
        else:
            trainer[name] = parse_trainer_flag(name, value)
    try:
        config = Config(**own, trainer=trainer)
    except ValidationError as error:
        raise explain(error) from None
    if config.train_from_scratch and "finetuning_type" not in own:
        config.finetuning_type = "full"
    _refuse_options_without_effect(config)
    _refuse_contradictions(config)
    return config


def _refuse_options_without_effect(config: Config) -> None:
    for group in GROUPS:
        given = sorted(config.model_fields_set & group.model_fields.keys())
        if given and group.only_with and not config.uses(group):
            setting, values = group.only_with
            raise UsageError(
                f"--{given[0]} has no effect with --{setting} {getattr(config, setting)}. "
                f"Remove it, or use --{setting} {' or '.join(values)}."
            )
    for name in ("reward_label", "reward_model_quantization_bit", "reward_model_device"):
        if name in config.model_fields_set and not config.reward_model:
            raise UsageError(f"--{name} has no effect without --reward_model.")
    if "buffer_size" in config.model_fields_set and not config.streaming:
        raise UsageError("--buffer_size has no effect without --streaming.")
    trackers = config.trainer.get("report_to", [])
    for name, tracker in (("wandb_tags", "wandb"), ("logging_dir", "tensorboard")):
        if getattr(config, name) and not {tracker, "all"} & set(trackers):
            raise UsageError(f"--{name} has no effect without --report_to {tracker}.")


def _refuse_contradictions(config: Config) -> None:
    if config.train_from_scratch and config.finetuning_type != "full":
        raise UsageError(
            "--train_from_scratch needs --finetuning_type full: LoRA would freeze random weights."
        )
    if config.val_size > 1 and not float(config.val_size).is_integer():
        raise UsageError(f"--val_size must be a share below 1 or a whole number, not {config.val_size}.")
    if config.pure_bf16 and (config.trainer.get("fp16") or config.trainer.get("bf16") is False):
        raise UsageError("--pure_bf16 cannot go with --fp16 or --bf16 false.")
    if config.streaming:
        _refuse_for_streaming(config)
    if config.adapter_name_or_path:
        refuse_lora_shape(config, "--adapter_name_or_path continues an adapter as it is")


def _refuse_for_streaming(config: Config) -> None:
    flags = config.trainer
    if flags.get("max_steps", -1) < 0 or "num_train_epochs" in flags:
        raise UsageError("--streaming cannot count epochs. Give --max_steps, and no --num_train_epochs.")
    if 0 < config.val_size < 1:
        raise UsageError("--streaming cannot take a share of the data. Give --val_size a number of rows.")
    if flags.get("train_sampling_strategy") == "group_by_length":
        raise UsageError("--train_sampling_strategy group_by_length has no effect with --streaming.")
    for name in ("dataloader_num_workers", "ignore_data_skip"):
        if flags.get(name):
            raise UsageError(f"--{name} has no effect with --streaming.")


def refuse_lora_shape(config: Config, reason: str) -> None:
    """For an adapter that exists already, whose rank, scale and targets are settled."""
    for name in LoraOptions.model_fields:
        if name.startswith("lora_") and name in config.model_fields_set:
            raise UsageError(f"--{name} has no effect: {reason}.")
