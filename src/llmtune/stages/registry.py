"""Finds a stage by its name, by its file or among installed packages. Only loading one imports torch."""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, NamedTuple

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.declaration import Options
from llmtune.core.config.options import RunOptions
from llmtune.core.config.stage_options import LabelOptions, PtOptions
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.stages import options

if TYPE_CHECKING:
    from llmtune.training.stage import Stage

ENTRY_POINTS = "llmtune.stages"
DEFAULT_STAGE: str = RunOptions.model_fields["stage"].default


class BuiltIn(NamedTuple):
    location: str  # MODULE:CLASS, within this package
    options: type[Options]
    reads: str  # the kind of data
    purpose: str


BUILT_IN = {
    "pt": BuiltIn("pt:Pretraining", options.PtConfig, "documents", "Go on pretraining on documents"),
    "sft": BuiltIn("sft:SFT", options.SftConfig, "chats", "Learn from example chats"),
    "rm": BuiltIn("rm:RewardModeling", options.RmConfig, "preferences", "Train a model that scores replies"),
    "dpo": BuiltIn("dpo:DPO", options.DpoConfig, "preferences", "Prefer the better of two replies"),
    "kto": BuiltIn("kto:KTO", options.KtoConfig, "ratings", "Learn from thumbs up and down"),
    "ppo": BuiltIn("ppo:PPO", options.PpoConfig, "prompts", "Reinforce by a reward, with a critic"),
    "grpo": BuiltIn("grpo:GRPO", options.GrpoConfig, "prompts", "Reinforce by a reward, in groups"),
    "distill": BuiltIn("distill:Distillation", options.DistillConfig, "chats", "Learn from a larger model"),
}
STAGE_ALIASES = {"orpo": "dpo", "simpo": "dpo"}  # losses that other tools call stages
# The stage that each kind of data is most often meant for.
STAGE_FOR = {"chats": "sft", "preferences": "dpo", "ratings": "kto", "prompts": "grpo", "documents": "pt"}


def stages_with(option: str) -> list[str]:
    """Returns the built-in stages that take an option. One that is in no stage's config is for all."""
    return [name for name, stage in BUILT_IN.items() if option in stage.options.model_fields] or [*BUILT_IN]


def load_stage(stage: object) -> "type[Stage]":
    """Takes a name, FILE.py:NAME, or the class itself."""
    from llmtune.rewards.user_code import calling
    from llmtune.training.stage import Stage

    found = stage
    if isinstance(stage, str):
        found = calling.load(stage, {}, "--stage") if ":" in stage else _load_named(stage)
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise UsageError(f"--stage {stage} is no subclass of llmtune.Stage.")
    if missing := sorted(found.__abstractmethods__):
        raise UsageError(f"The stage {found.__name__} must define {' and '.join(missing)}.")
    return found


def options_of(stage: "type[Stage]") -> tuple[type[Options], ...]:
    """Returns the `Config` of a stage and of each that it extends, with the options of what it reads."""
    from llmtune.training.stage import Stage

    configs = [vars(parent)["Config"] for parent in stage.__mro__ if "Config" in vars(parent)]
    if not all(isinstance(config, type) and issubclass(config, Options) for config in configs):
        raise UsageError(f"The Config of the stage {stage.__name__} must extend llmtune.Options.")
    if not any(issubclass(config, PtOptions) for config in configs):
        configs.append(ChatConfig)
    return (*configs, LabelOptions) if stage.encoder is Stage.encoder else tuple(configs)


def _load_named(name: str) -> object:
    if name in BUILT_IN:
        return EntryPoint(name, f"{__package__}.{BUILT_IN[name].location}", ENTRY_POINTS).load()
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        names = [*BUILT_IN, *sorted(installed.names)]
        hint = did_you_mean(name, names)
        raise UsageError(f"--stage must be one of {', '.join(names)}, or FILE.py:NAME, not {name}.{hint}")
    try:
        return installed[name].load()
    except Exception as error:
        raise UsageError(
            f"--stage {name} cannot import {installed[name].value}: {first_line(error)}"
        ) from error
