"""From flat settings, however they were given, to a checked `Config`."""

import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from llmtune.config.export_options import ExportConfig
from llmtune.config.options import GROUPS, Config
from llmtune.config.rules import check_rules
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


def parse_settings(settings: Mapping[str, Any]) -> Config:
    given = known_settings(settings, {*OWN_NAMES, *flag_types()})
    own = {name: value for name, value in given.items() if name in OWN_NAMES}
    trainer = {name: parse_trainer_flag(name, value) for name, value in given.items() if name not in own}
    config = build(Config, own | {"trainer": trainer})
    if config.train_from_scratch and "finetuning_type" not in own:
        config.finetuning_type = "full"
    check_rules(config)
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
