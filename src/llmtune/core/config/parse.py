"""Turns flat settings into a checked config, and parses those of `export` and `serve`."""

import os
import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from llmtune.core.config import recipes
from llmtune.core.config.aliases import OLD_NAMES, current_name, translate
from llmtune.core.config.command_options import AgreementOptions, ExportConfig, GgufOptions, ServeConfig
from llmtune.core.config.declaration import Needs, Options, Use
from llmtune.core.config.values import explain, refuse_idle, refuse_switch_as_number
from llmtune.core.redaction import keep_secret
from llmtune.errors import Refusals, UsageError, did_you_mean

Settings = TypeVar("Settings", bound=Options)


def parse_export_settings(settings: Mapping[str, Any]) -> ExportConfig:
    config = build(ExportConfig, known_settings(recipes.for_inference(settings), ExportConfig.model_fields))
    if config.cutoff_len and (config.rope_factor or not config.rope_scaling):
        raise UsageError("--cutoff_len has no effect on an export, but to give --rope_scaling its factor.")
    _refuse_loading_options(config, Use.EXPORT, "on an export: whoever loads it chooses")
    kind = "gguf" if config.is_gguf else config.export_format or "transformers"
    idle = {"export_size"} if config.is_gguf else {*GgufOptions.model_fields, *AgreementOptions.model_fields}
    if kind == "peft":
        idle |= {"export_size", "export_dtype", "merge_into", "rope_scaling"}
        if not config.context:
            raise UsageError("--export_format peft needs --context. Any other run is a peft adapter already.")
    refuse_idle(idle & config.model_fields_set, f"with --export_format {kind}")
    if not config.verify_gguf:
        refuse_idle(
            AgreementOptions.model_fields.keys() & config.model_fields_set, "with --verify_gguf false"
        )
    if config.gguf_type in ("f32", "f16", "bf16") and config.export_dtype != "auto":
        raise UsageError(
            f"--export_dtype has no effect with --gguf_type {config.gguf_type}, which is the type."
        )
    return config


def parse_serve_settings(settings: Mapping[str, Any]) -> ServeConfig:
    config = build(ServeConfig, known_settings(settings, ServeConfig.model_fields))
    _refuse_loading_options(config, Use.SERVE, "in `llmtune serve`: the engine chooses")
    return config


def _refuse_loading_options(config: Options, use: Use, reason: str) -> None:
    for name, uses in config.marked(Use).items():
        if use not in uses and getattr(config, name) != type(config).model_fields[name].default:
            raise UsageError(f"--{name} has no effect {reason}.")


def known_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns the settings under today's names. None restores a default, and so can undo a file's key."""
    values = filter_known(settings, names, refusals := Refusals())
    refusals.raise_any()
    return values


def filter_known(settings: Mapping[str, Any], names: Collection[str], refusals: Refusals) -> dict[str, Any]:
    for name, value in settings.items():
        if current_name(str(name)) == "hub_token":
            keep_secret(value)
    values = translate(settings, names, refusals)
    for name, value in values.items():
        if name not in names and not recipes.refuse_lacking(name, value, refusals):
            candidates = [*names, *(old for old in OLD_NAMES if current_name(old) in names)]
            hint = did_you_mean(name, (flag for flag in candidates if _is_misspelt(name, flag)), prefix="--")
            refusals.add(f"There is no option --{name}.{hint or ' See `llmtune --help`.'}")
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in values.items()
        if name in names and value is not None
    }


def _is_misspelt(name: str, flag: str) -> bool:
    """Allows for one wrong letter. Another word, initial or number makes it another setting."""
    name, flag = name.lower().replace("_", ""), flag.replace("_", "")
    if name[:1] != flag[:1] or re.findall(r"\d", name) != re.findall(r"\d", flag):
        return False
    shared = sum(block.size for block in SequenceMatcher(None, name, flag).get_matching_blocks())
    return max(len(name), len(flag)) - shared <= 1


def build(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    values = {
        name: value.lower() if isinstance(value, str) and _is_choice(kind, name) else value
        for name, value in values.items()
    }
    try:
        config = kind(**values)
    except ValidationError as error:
        raise explain(error) from None
    for name in (name for name in values if not _is_choice(kind, name)):
        refuse_switch_as_number(name, values[name], getattr(config, name))
    for name, needs in kind.marked(Needs).items():
        if name in values and not getattr(config, needs.other):
            raise UsageError(f"--{name} has no effect without --{needs.other}.")
    for name in ("quantization_type", "double_quantization"):
        if name in values and getattr(config, "quantization_bit", None) != 4:
            raise UsageError(f"--{name} has no effect without --quantization_bit 4.")
    return config


def _is_choice(kind: type[Options], name: str) -> bool:
    """Tells whether the option takes one of some words, whose case does not matter."""
    annotation = kind.model_fields[name].annotation
    return Literal in map(get_origin, (annotation, *get_args(annotation)))
