"""Declares the built-in stages' own options, apart from their code so that `--help` needs no torch."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.declaration import Options, Resume
from llmtune.core.config.options import Config
from llmtune.core.config.stage_options import (
    DistillOptions,
    GenerationOptions,
    GradingConfig,
    LabelOptions,
    NextTokenOptions,
    OnlineConfig,
    PairOptions,
    PtOptions,
    ReferenceOptions,
)
from llmtune.core.config.types import Share

PREFERENCE_LOSSES = ("sigmoid", "ipo", "orpo", "simpo")


def _preference_loss(value: Any) -> Any:
    if not isinstance(value, str) or ":" in value:
        return value
    if value.lower() not in PREFERENCE_LOSSES:
        raise ValueError(f"it must be FILE.py:NAME, or one of {', '.join(PREFERENCE_LOSSES)}")
    return value.lower()


def _scaling(value: Any) -> Any:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class RmOptions(Options):
    """Reward modelling"""

    center_rewards_coefficient: NonNegativeFloat = 0.0
    """Weight of a loss that keeps the mean of a pair's scores near zero."""


class ImplicitRewardOptions(Options):
    """Implicit rewards"""

    pref_beta: PositiveFloat = 0.1
    """Beta, which scales a log-probability into a reward. In orpo it is the odds-ratio loss's weight."""


class DpoOptions(Options):
    """DPO"""

    pref_loss: Annotated[str | Callable[..., Any], AfterValidator(_preference_loss)] = "sigmoid"
    """sigmoid (DPO), ipo, orpo, simpo or FILE.py:NAME. orpo and simpo need no reference model."""
    pref_ftx: NonNegativeFloat = 0.0
    """Weight of the sft loss on the chosen completions. orpo adds 1 to it."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The fraction of pairs that are assumed to be ranked wrongly, in sigmoid and simpo."""
    simpo_gamma: NonNegativeFloat | None = None
    """SimPO's target reward margin. Default: 0.5."""


class KtoOptions(Options):
    """KTO"""

    label_column: str | None = None
    """The column that says whether a completion is desirable. Default: label or kto_tag."""
    kto_chosen_weight: PositiveFloat = 1.0
    """Weight of the desirable completions. Raise it if they are the rarer kind."""
    kto_rejected_weight: PositiveFloat = 1.0
    """Weight of the undesirable completions. Raise it if they are the rarer kind."""


class PpoOptions(Options):
    """PPO"""

    ppo_buffer_size: PositiveInt = 4
    """Number of mini-batches in a rollout. Each has the usual batch size, and is one step."""
    ppo_epochs: PositiveInt = 2
    """Number of passes over each rollout."""
    ppo_kl_coef: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.06
    """Weight of the KL penalty."""
    ppo_target: Annotated[PositiveFloat | None, Resume.ADJUSTABLE] = None
    """Adapt that weight to hold a completion's KL near this value."""
    ppo_max_kl: Annotated[PositiveFloat | None, Resume.ADJUSTABLE] = None
    """End the run, and save it, once a rollout's mean KL is above this value."""
    target_kl: Annotated[PositiveFloat, Resume.ADJUSTABLE] = 0.1
    """Sample a new rollout early once the approximate KL per token from the old policy is above this."""
    ppo_score_norm: bool = True
    """Normalise scores to mean 0 and standard deviation 1."""
    ppo_score_clip: NonNegativeFloat | None = None
    """Clip scores to plus or minus this value, or with 0 not at all. Default: 5 if they are normalised."""
    missing_eos_penalty: NonNegativeFloat | None = None
    """Subtract this from the score of an unfinished completion. Default: 1, or 0 with the plain template."""
    ppo_gamma: Share = 1.0
    """Discount factor per token."""
    ppo_lambda: Share = 1.0
    """The lambda of GAE. Below 1, early tokens learn of the score only through the critic."""
    ppo_clip: PositiveFloat = 0.2
    """Clip range of the probability ratio."""
    ppo_value_clip: PositiveFloat = 0.2
    """Clip range of a value's change."""
    ppo_value_coef: NonNegativeFloat = 0.1
    """Weight of the value loss."""
    critic: Literal["shared", "separate"] = "shared"
    """shared puts a value head on the policy. separate trains another adapter or model as the critic."""
    critic_learning_rate: PositiveFloat | None = None
    """The critic's learning rate. Default: by the model's size for a value head, or else the policy's."""


class GrpoOptions(Options):
    """GRPO"""

    num_generations: Annotated[int, Field(ge=2)] = 8
    """Number of completions for each prompt. The batch size counts prompts."""
    grpo_epochs: PositiveInt = 1
    """Number of steps on each rollout."""
    grpo_kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL penalty. With 0, no reference model is loaded."""
    grpo_clip: PositiveFloat | None = None
    """Clip range of the probability ratio, from a rollout's second step on. Default: 0.2."""
    grpo_clip_high: PositiveFloat | None = None
    """Another clip range for ratios above 1."""
    grpo_loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """dapo averages over all tokens, grpo over each completion first, and dr_grpo over a fixed length."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """Divide advantages by the standard deviation of the group or the batch, or by none."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Clip each token's probability ratio, or with sequence their geometric mean in a completion (GSPO)."""
    drop_tied_groups: bool = False
    """Leave the groups whose rewards are all equal out of the loss, and of its mean."""
    resample_tied_groups: NonNegativeInt = 0
    """Sample a tied group's prompt again, up to this many times."""


class PtConfig(PtOptions, NextTokenOptions): ...


class SftConfig(GradingConfig, NextTokenOptions): ...


class RmConfig(ChatConfig, PairOptions, RmOptions): ...


class DpoConfig(
    ChatConfig, LabelOptions, PairOptions, ImplicitRewardOptions, DpoOptions, ReferenceOptions
): ...


class KtoConfig(ChatConfig, PairOptions, ImplicitRewardOptions, KtoOptions, ReferenceOptions): ...


class DistillConfig(ChatConfig, DistillOptions, GenerationOptions): ...


class PpoConfig(OnlineConfig, PpoOptions): ...


class GrpoConfig(OnlineConfig, GrpoOptions): ...


class BuiltInConfig(
    Config, RmOptions, ImplicitRewardOptions, DpoOptions, KtoOptions, PpoOptions, GrpoOptions
):
    """Has the options of every built-in stage, so that one of another stage is refused by name."""


GROUPS = BuiltInConfig.groups()
