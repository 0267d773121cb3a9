"""The options of the stages that learn from preferences and rewards. Each docstring is its help text."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmtune.config.stage_kinds import ONLINE_STAGES
from llmtune.config.types import Bits, Functions, Location, Locations, Options, Scope, Share, comma_list


def _scaling(value: Any) -> Any:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class RmOptions(Options):
    """Reward modelling"""

    only_with: ClassVar[Scope] = ("stage", ("rm",))

    center_rewards_coefficient: NonNegativeFloat = 0.0
    """Weight of a loss that keeps the mean of a pair's scores near zero."""


class DpoOptions(Options):
    """DPO"""

    only_with: ClassVar[Scope] = ("stage", ("dpo",))

    pref_loss: Literal["sigmoid", "ipo", "orpo", "simpo"] = "sigmoid"
    """sigmoid (DPO), ipo, orpo or simpo. The last two need no reference."""
    pref_beta: PositiveFloat = 0.1
    """Scales an answer's log-probability into its reward. In orpo it weighs the odds-ratio term."""
    pref_ftx: NonNegativeFloat = 0.0
    """Weight of the sft loss on the better answers. orpo has 1 of its own."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of pairs that are taken to be ranked wrongly, in sigmoid and simpo."""
    simpo_gamma: NonNegativeFloat | None = None
    """The margin that simpo asks of the rewards. Default: 0.5."""


class ReferenceOptions(Options):
    """Reference"""

    only_with: ClassVar[Scope] = ("stage", ("dpo", *ONLINE_STAGES))

    ref_model: Location | None = None
    """The model that KL is measured against. Default: the policy as it starts."""
    ref_model_quantization_bit: Bits | None = None
    """Load the reference in 4 or 8 bits."""
    ref_model_device: str | None = None
    """Another device for the reference."""


class RolloutOptions(Options):
    """Rollouts"""

    only_with: ClassVar[Scope] = ("stage", ONLINE_STAGES)

    reward_model: Locations = []
    """Runs of --stage rm, or any sequence-classification models, separated by commas."""
    reward_label: str | None = None
    """The class to reward, by name or number, if that model has several."""
    reward_model_quantization_bit: Bits | None = None
    """Load the reward model in 4 or 8 bits."""
    reward_model_device: str | None = None
    """Another device for the reward model, such as cpu or cuda:1."""
    reward_function: Functions = []
    """FILE.py:NAME, a function of prompts, completions and other columns; or several, separated by commas."""
    reward_weights: Annotated[list[float], BeforeValidator(comma_list)] = []
    """Of the reward models and then the functions, whose weighted sum is the reward. Default: 1 each."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of every probability in the loss."""


class GenerationOptions(Options):
    """Generation"""

    only_with: ClassVar[Scope] = ("stage", ONLINE_STAGES)
    also_with: ClassVar[str | None] = "predict_with_generate"

    max_new_tokens: PositiveInt = 128
    """Tokens in the longest answer."""
    generation_batch_size: PositiveInt = 32
    """Answers that a process generates at once. It decides memory and speed, never the answers."""
    ds3_gather_for_generation: bool = True
    """Under ZeRO-3, gather the model once to generate. With false it comes a layer at a time, slowly."""


class PpoOptions(Options):
    """PPO"""

    only_with: ClassVar[Scope] = ("stage", ("ppo",))

    ppo_buffer_size: PositiveInt = 4
    """Mini-batches in a rollout. Each has the usual batch size, and is one step."""
    ppo_epochs: PositiveInt = 2
    """Passes over each rollout."""
    ppo_kl_coef: NonNegativeFloat = 0.06
    """The price of a nat of KL to the reference, in standard deviations of the score."""
    ppo_target: PositiveFloat | None = None
    """Adapt that price, to hold an answer's KL near this many nats."""
    ppo_max_kl: PositiveFloat | None = None
    """End the run, and save it, once a rollout's mean KL is above this."""
    ppo_max_drift: PositiveFloat = 0.1
    """Give up a rollout for a new one once the policy is this far from it, in nats a token."""
    ppo_score_norm: bool = True
    """Bring scores to mean 0 and standard deviation 1."""
    ppo_score_clip: NonNegativeFloat | None = None
    """Then clip them to plus or minus this; 0 clips nothing. Default: 5 if they are normalised."""
    missing_eos_penalty: NonNegativeFloat | None = None
    """Then take this from an answer that never ended. Default: 1, or 0 under the plain template."""
    ppo_gamma: Share = 1.0
    """Discount for each token."""
    ppo_lambda: Share = 0.95
    """The lambda of generalised advantage estimation."""
    ppo_clip: PositiveFloat = 0.2
    """Clip range of the probability ratio."""
    ppo_value_clip: PositiveFloat = 0.2
    """Clip range of a value's change."""
    ppo_value_coef: NonNegativeFloat = 0.1
    """Weight of the value loss."""
    critic: Literal["shared", "separate"] = "shared"
    """shared is a value head on the policy; separate, its own adapter or model from the reward model."""
    critic_learning_rate: PositiveFloat | None = None
    """Default: 3e-4 for a value head, and the policy's rate for a separate critic."""


class GrpoOptions(Options):
    """GRPO"""

    only_with: ClassVar[Scope] = ("stage", ("grpo",))

    num_generations: Annotated[int, Field(ge=2)] = 8
    """Answers to each prompt. The batch size counts prompts."""
    grpo_epochs: PositiveInt = 1
    """Steps on each rollout."""
    grpo_kl_coef: NonNegativeFloat = 0.0
    """Weight of each token's KL to the reference. With 0, none is loaded."""
    grpo_clip: PositiveFloat | None = None
    """Clip range of the probability ratio, from a rollout's second step on. Default: 0.2."""
    grpo_clip_high: PositiveFloat | None = None
    """Another range for ratios above 1."""
    grpo_loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """dapo: the mean over tokens; grpo: over answers of each one's mean; dr_grpo: over a fixed length."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """Divide advantages by the standard deviation of the group or the batch, or by none."""
