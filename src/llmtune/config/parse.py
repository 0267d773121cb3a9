"""From flat settings, however they were given, to a checked `Config`."""

import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from llmtune.config.export_options import ExportConfig
from llmtune.config.options import GROUPS, Config
from llmtune.config.spellings import OLD_NAMES, current_name, translate
from llmtune.config.trainer_flags import flag_types, parse_trainer_flag
from llmtune.config.types import Options
from llmtune.config.values import explain
from llmtune.errors import UsageError, did_you_mean
from llmtune.secrecy import keep_secret

OWN_NAMES = {name for group in GROUPS for name in group.model_fields}
Settings = TypeVar("Settings", bound=Options)

# Each has effect only if the other is on.
_NEEDS = {
    "answer_pattern": "predict_with_generate",
    "buffer_size": "streaming",
    "max_eval_samples": "eval_dataset",
    "rope_factor": "rope_scaling",
    **dict.fromkeys(("reward_label", "reward_model_quantization_bit", "reward_model_device"), "reward_model"),
    **dict.fromkeys(("hub_model_id", "hub_private_repo", "hub_revision"), "push_to_hub"),
}
_METHODS = {
    "create_new_adapter": ("lora",),
    "device_map": ("lora",),
    "new_special_tokens": ("lora", "full", "freeze"),
    "shift_attn": ("lora", "full", "freeze"),
}


def parse_settings(settings: Mapping[str, Any]) -> Config:
    given = known_settings(settings, {*OWN_NAMES, *flag_types()})
    own = {name: value for name, value in given.items() if name in OWN_NAMES}
    trainer = {name: parse_trainer_flag(name, value) for name, value in given.items() if name not in own}
    config = build(Config, own | {"trainer": trainer})
    if config.train_from_scratch and "finetuning_type" not in own:
        config.finetuning_type = "full"
    _refuse_options_without_effect(config)
    _refuse_contradictions(config)
    return config


def parse_export_settings(settings: Mapping[str, Any]) -> ExportConfig:
    config = build(ExportConfig, known_settings(settings, ExportConfig.model_fields))
    if config.cutoff_len and (config.rope_factor or not config.rope_scaling):
        raise UsageError("--cutoff_len has no effect on an export, but to give --rope_scaling its factor.")
    for name in ("flash_attn", "use_fast_tokenizer"):
        if getattr(config, name) != ExportConfig.model_fields[name].default:
            raise UsageError(f"--{name} has no effect on an export: whoever loads it chooses.")
    return config


def known_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A value of None stands for the default, so that a flag can undo a key of a file."""
    for name, value in settings.items():
        if current_name(str(name)) == "hub_token":
            keep_secret(value)
    given = translate(settings, names)
    for name in given:
        if name not in names:
            spellings = [*names, *(old for old in OLD_NAMES if current_name(old) in names)]
            hint = did_you_mean(name, spellings, prefix="--")
            raise UsageError(f"There is no option --{name}.{hint or ' See `llmtune --help`.'}")
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
        if value is not None
    }


def build(kind: type[Settings], given: Mapping[str, Any], needs: Mapping[str, str] = _NEEDS) -> Settings:
    try:
        config = kind(**given)
    except ValidationError as error:
        raise explain(error) from None
    for name, needed in needs.items():
        if name in given and not getattr(config, needed):
            raise UsageError(f"--{name} has no effect without --{needed}.")
    for name in ("quantization_type", "double_quantization"):
        if name in given and getattr(config, "quantization_bit", None) != 4:
            raise UsageError(f"--{name} has no effect without --quantization_bit 4.")
    return config


def _refuse_options_without_effect(config: Config) -> None:
    for group in GROUPS:
        given = sorted(config.model_fields_set & group.model_fields.keys())
        if given and group.only_with and not config.uses(group):
            setting, values = group.only_with
            switch = f", or --{group.also_with}" if group.also_with else ""
            raise UsageError(
                f"--{given[0]} has no effect with --{setting} {getattr(config, setting)}. "
                f"Remove it, or use --{setting} {' or '.join(values)}{switch}."
            )
    for name, methods in _METHODS.items():
        if getattr(config, name) and config.finetuning_type not in methods:
            raise UsageError(
                f"--{name} has no effect with --finetuning_type {config.finetuning_type}. "
                f"Remove it, or use --finetuning_type {' or '.join(methods)}."
            )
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
    if config.train_on_prompt and config.mask_history:
        raise UsageError("--train_on_prompt and --mask_history exclude each other. Give one.")
    if config.is_online and config.max_target_length:
        raise UsageError(
            f"--max_target_length has no effect with --stage {config.stage}. Use --max_new_tokens."
        )
    if (weights := config.interleave_probs) and (
        len(weights) != len(config.dataset) or config.mix_strategy == "concat"
    ):
        raise UsageError(
            "--interleave_probs needs a weight for each --dataset, and no --mix_strategy concat."
        )
    if config.predict_with_generate and not (config.val_size or config.eval_dataset):
        raise UsageError(
            "--predict_with_generate needs data to evaluate on. Add --val_size or --eval_dataset."
        )
    if config.streaming:
        _refuse_for_streaming(config)
    if config.shift_attn and not config.packing:
        raise UsageError("--shift_attn needs packed rows. Remove --packing false.")
    if config.finetuning_type == "prefix" and config.trainer.get("activation_checkpointing"):
        raise UsageError(
            "--activation_checkpointing cannot go with --finetuning_type prefix: it would drop the prefix."
        )


def _refuse_for_streaming(config: Config) -> None:
    flags = config.trainer
    if flags.get("max_steps", -1) < 0 or "num_train_epochs" in flags:
        raise UsageError("--streaming cannot count epochs. Give --max_steps, and no --num_train_epochs.")
    if 0 < config.val_size < 1:
        raise UsageError("--streaming cannot take a share of the data. Give --val_size a number of rows.")
    if flags.get("train_sampling_strategy") == "group_by_length":
        raise UsageError("--train_sampling_strategy group_by_length has no effect with --streaming.")
    for name in (
        "dataloader_num_workers",
        "ignore_data_skip",
        "preprocessing_num_workers",
        "mix_strategy",
        "interleave_probs",
    ):
        if flags.get(name) or getattr(config, name, None):
            raise UsageError(f"--{name} has no effect with --streaming.")
