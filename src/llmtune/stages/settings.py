"""Turns the flat settings of a training run, however they were given, into its checked config."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from llmtune.core.config import dialects, recipes
from llmtune.core.config.aliases import current_name
from llmtune.core.config.declaration import Options
from llmtune.core.config.parse import build, filter_known
from llmtune.core.config.rules import check_options, check_rules
from llmtune.core.config.trainer_flags import flag_types, parse_trainer_flag
from llmtune.core.config.values import convert
from llmtune.errors import Refusals, UsageError
from llmtune.stages.options import BuiltInConfig
from llmtune.stages.registry import (
    BUILT_IN,
    DEFAULT_STAGE,
    STAGE_ALIASES,
    load_stage,
    options_of,
    stages_with,
)

if TYPE_CHECKING:
    from llmtune.training.stage import Stage

# trl gives each of these names to different settings, in different trainers.
_TRL_NAMES = {"beta": ("pref_beta", "grpo_kl_coef"), "loss_type": ("pref_loss", "grpo_loss")}
_TRL_USUAL_LOSSES = {"sft": ["nll", "chunked_nll"], "kto": ["kto"]}


def parse_settings(settings: Mapping[str, Any]) -> tuple["type[Stage]", BuiltInConfig]:
    settings = {str(name).replace("-", "_"): value for name, value in settings.items()}
    settings.pop("gives_scores", None)  # a run's llmtune.yaml records it of its stage
    settings = dialects.translate(settings, refusals := Refusals())
    stage = _take_stage(settings)
    stage_options = options_of(stage)
    kind = config_type(stage_options)
    # These keep their meaning, even if another tool has a flag of the same name.
    added = {name: settings.pop(name) for name in kind.added_names() & settings.keys()}
    with refusals.collecting():
        _read_trl_names(settings, {name for options in stage_options for name in options.model_fields})

    trainer_flags, option_names = {}, kind.option_names()
    settings = filter_known(
        recipes.for_training(settings, refusals), {*option_names, *flag_types()}, refusals
    )
    options = {name: value for name, value in (settings | added).items() if name in option_names}
    for name in (name for name in settings if name not in options):
        with refusals.collecting():
            trainer_flags[name] = parse_trainer_flag(name, settings[name])
    with refusals.collecting():
        config = build(
            kind, _with_implied(options) | {"trainer": trainer_flags, "stage_options": stage_options}
        )
        if config.early_stopping_steps:
            config = config.replace(trainer={"load_best_model_at_end": True} | config.trainer)
        _refuse_those_of_other_stages(config, refusals)
        check_options(config, refusals)
    refusals.raise_any()
    check_rules(config)
    return stage, config


def config_type(stage_options: tuple[type[Options], ...]) -> type[BuiltInConfig]:
    """Returns the class that has every built-in option, and those that a user's stage adds."""
    added = [options for options in stage_options if not options.is_built_in() and options.model_fields]
    taken = {*dir(BuiltInConfig), *BuiltInConfig.model_fields, *flag_types()}
    for name in (name for options in added for name in options.declared_names()):
        if name in taken:
            raise UsageError(f"The stage declares --{name}, which llmtune has already. Choose another name.")
    return type("Config", (*added, BuiltInConfig), {"__module__": __name__}) if added else BuiltInConfig


def _take_stage(settings: dict[str, Any]) -> "type[Stage]":
    """Loads the stage, and leaves the text that names it in the settings."""
    stage = settings.get("stage") or DEFAULT_STAGE
    if not isinstance(stage, str):
        found = load_stage(stage)
        location = f"{found.__module__}:{found.__name__}"
        names = {f"{__package__}.{built_in.location}": name for name, built_in in BUILT_IN.items()}
        settings["stage"] = names.get(location, location)
        return found
    if (name := stage.lower()) in STAGE_ALIASES:
        losses = [settings.pop(key) for key in list(settings) if current_name(key) == "pref_loss"]
        if any(str(loss or name).lower() != name for loss in losses):
            raise UsageError(
                f"--stage {name} is --stage dpo --pref_loss {name}. Remove the other --pref_loss."
            )
        settings["pref_loss"], name = name, STAGE_ALIASES[name]
    settings["stage"] = name if name in BUILT_IN else stage
    return load_stage(settings["stage"])


def _read_trl_names(settings: dict[str, Any], stage_flags: set[str]) -> None:
    stage, loss = settings["stage"], settings.get("loss_type")
    if isinstance(loss, list) and len(loss) == 1:
        loss = settings["loss_type"] = loss[0]
    if loss in _TRL_USUAL_LOSSES.get(stage, []):
        del settings["loss_type"]
    elif loss == "dft":
        recipes.set_flag(settings, "loss_type", "use_dft_loss", bool(settings.pop("loss_type")))
    for name, flags in _TRL_NAMES.items():
        if (value := settings.pop(name, None)) is not None:
            if not (flag := next((flag for flag in flags if flag in stage_flags), None)):
                raise UsageError(
                    f"--{name} {value} has no meaning with --stage {stage}. Give trl's command as --stage."
                )
            recipes.set_flag(settings, name, flag, value)


def _with_implied(options: dict[str, Any]) -> dict[str, Any]:
    if convert("train_from_scratch", options.get("train_from_scratch", False), bool):
        options.setdefault("finetuning_type", "full")
    if options.get("ptuning_checkpoint"):
        options.setdefault("finetuning_type", "prefix")
    if options.get("metric"):
        options.setdefault("predict_with_generate", True)
    if convert("label_smoothing_factor", options.get("label_smoothing_factor", 0), float) == 0:
        options.pop("label_smoothing_factor", None)  # transformers' recipes have it in any stage
    return {name: value for name, value in options.items() if value is not None}


def _refuse_those_of_other_stages(config: BuiltInConfig, refusals: Refusals) -> None:
    for name in sorted((config.model_fields_set & config.option_names()) - config.stage_option_names()):
        refusals.add(
            f"--{name} has no effect with --stage {config.stage}. "
            f"Remove it, or use --stage {' or '.join(stages_with(name))}."
        )
