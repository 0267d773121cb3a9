"""Declares each stage's options. They are here, not beside the stage, so that `--help` needs no torch."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.declaration import Markers, Needs, Options, Resume, Saved, Use
from llmtune.core.config.types import (
    Bits,
    Callables,
    Functions,
    Location,
    Locations,
    Names,
    Pattern,
    Share,
    comma_list,
)


def _scaling(value: Any) -> Any:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class LabelOptions(Options):
    """Labels"""

    train_on_prompt: Annotated[bool, Use.LOSS] = False
    """Put the next-token loss on the whole chat, not only on the completions."""


class SftOptions(Options):
    """Supervised fine-tuning"""

    mask_history: Annotated[bool, Use.LOSS] = False
    """Put loss only on each chat's last completion."""
    use_dft_loss: bool = False
    """Weight each token's loss by its probability (dynamic fine-tuning)."""
    predict_with_generate: bool = False
    """In evaluation, also generate each chat's last completion, and grade it. --metric implies this."""
    metric: Annotated[Functions, Use.GENERATION] = []
    """json, label, tool_call, math, judge, text or FILE.py:NAME, or several. Default: what suits the data."""


class MetricOptions(Options):
    """Metrics and reward functions"""

    markers: ClassVar[Markers] = (Use.COMPLETING,)

    answer_pattern: Pattern | None = None
    """A regular expression whose last match is a text's final answer. Default: GSM8K's, or the whole text."""
    judge_url: Annotated[str | None, Resume.FREE] = None
    """The judge's OpenAI-compatible URL, which ends in /v1. The variable JUDGE_API_KEY holds any key."""
    judge_model: str | None = None
    """The judge's name at that URL."""
    judge_criteria: str | None = None
    """What the judge is asked. Default: which reply is more correct and helpful."""
    reward_timeout: Annotated[PositiveFloat | None, Resume.FREE, Saved.IF_GIVEN] = 1200
    """Save and stop if one call of your reward function, metric or environment's reset takes more seconds."""


class PtOptions(Options):
    """Pretraining"""

    text_column: Annotated[str | None, Use.LOSS] = None
    """The column that holds a document. Default: text, or the only column."""
    add_eos_token: bool = True
    """Put the end token after each document."""
    train_from_scratch: bool = False
    """Start from random weights, built from the model's config. This implies full tuning."""


class PairOptions(Options):
    """Preferences"""

    markers: ClassVar[Markers] = (Use.PREDICT | Use.PREFERENCE,)

    chosen_column: str | None = None
    """The column that holds the chosen completion."""
    rejected_column: str | None = None
    """The column that holds the rejected completion."""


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

    pref_loss: Literal["sigmoid", "ipo", "orpo", "simpo"] = "sigmoid"
    """sigmoid (DPO), ipo, orpo or simpo. The last two need no reference model."""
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


class DistillOptions(Options):
    """Distillation"""

    teacher_model: Annotated[Location | None, Resume.BY_CONTENT] = None
    """The model to learn from. It must have the student's vocabulary. A hypernetwork's is its own model."""
    teacher_model_quantization_bit: Bits | None = None
    """Load the teacher in 4 or 8 bits."""
    teacher_model_device: Annotated[str | None, Resume.FREE] = None
    """Another device for the teacher."""
    distill_on: Literal["data", "samples"] = "data"
    """data trains on the records' completions, and samples on the student's own. That needs only prompts."""
    distill_loss: Literal["forward", "reverse"] | None = None
    """The direction of the KL: forward or reverse. Default: forward on data, and reverse on samples."""


class ReferenceOptions(Options):
    """Reference model"""

    ref_model: Annotated[Location | None, Resume.BY_CONTENT] = None
    """The model that KL is measured against. Default: the policy as it starts."""
    ref_model_quantization_bit: Bits | None = None
    """Load the reference model in 4 or 8 bits."""
    ref_model_device: Annotated[str | None, Resume.FREE] = None
    """Another device for the reference model."""


class RewardOptions(Options):
    """Rewards"""

    reward_model: Annotated[Locations, Resume.BY_CONTENT, Use.COMPLETING] = []
    """Runs of --stage rm, or any sequence-classification models, separated by commas."""
    reward_label: Annotated[str | None, Needs("reward_model"), Use.COMPLETING] = None
    """The class to reward, by name or number, if the reward model has several."""
    reward_model_quantization_bit: Annotated[Bits | None, Needs("reward_model"), Use.COMPLETING] = None
    """Load the reward model in 4 or 8 bits."""
    reward_model_device: Annotated[str | None, Needs("reward_model"), Resume.FREE, Use.COMPLETING] = None
    """Another device for the reward model, such as cpu or cuda:1."""
    reward_function: Annotated[Functions, Use.COMPLETING] = []
    """FILE.py:NAME, or the metric json, label, tool_call, math, judge or text; or several, with commas."""
    reward_weights: Annotated[list[float], BeforeValidator(comma_list), Use.COMPLETING] = []
    """A weight for each reward model and then each function. The reward is their sum. Default: 1 each."""


class RolloutOptions(Options):
    """Rollouts"""

    temperature: PositiveFloat = 1.0
    """The sampling temperature. It applies to every probability in the loss too."""


class VllmOptions(Options):
    """Rollouts on vLLM servers"""

    markers: ClassVar[Markers] = (Saved.IF_GIVEN,)

    rollout_engine: Annotated[Literal["native", "vllm"], Resume.FREE] = "native"
    """native samples in the training processes, and vllm on the servers of --vllm_server_url."""
    vllm_server_url: Annotated[Names, Resume.FREE] = []
    """The URL of a vLLM server that has the run's base model; or several, separated by commas."""
    vllm_server_timeout: Annotated[PositiveFloat, Resume.FREE] = 600
    """The run saves and stops once a server has been unavailable for this many seconds."""
    vllm_importance_sampling_cap: Annotated[float, Field(ge=1), Resume.ADJUSTABLE] = 2.0
    """A token's loss is weighted by the trainer's probability over the server's, up to this value."""
    overlap_rollouts: Annotated[bool, Resume.FREE] = False
    """Sample the next rollout during the step before it, with weights that are one step old."""


class ToolOptions(Options):
    """Tools and environments"""

    tools: Callables = []
    """FILE.py:NAME, a function that the model may call; or several, separated by commas."""
    environment: Location | Callable[..., Any] | None = None
    """FILE.py:CLASS, which holds an episode's state. Its methods are tools, and it may give a reward."""
    max_turns: Annotated[PositiveInt, Saved.IF_GIVEN] = 8
    """Maximum number of the model's turns in an episode. --max_new_tokens bounds the whole episode."""
    tool_timeout: Annotated[PositiveFloat, Resume.FREE, Saved.IF_GIVEN] = 30
    """A call that takes more seconds than this gets an error as its result."""


class GenerationOptions(Options):
    """Generation, which sft does with --predict_with_generate, and distill on samples"""

    max_new_tokens: PositiveInt = 1024
    """Maximum tokens of a completion. The default is 4096 with reasoning, and at most half the context."""
    generation_batch_size: Annotated[PositiveInt | None, Resume.FREE] = None
    """Number of completions that a process generates at once. Default: what fits in the free memory."""
    ds3_gather_for_generation: Annotated[bool, Resume.FREE, Saved.IF_GIVEN] = True
    """Under ZeRO-3, gather the whole model to generate. With false, layers are gathered one by one."""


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
    ppo_max_drift: Annotated[PositiveFloat, Resume.ADJUSTABLE] = 0.1
    """Sample a new rollout early once the approximate KL per token from the old policy is above this."""
    ppo_score_norm: bool = True
    """Normalise scores to mean 0 and standard deviation 1."""
    ppo_score_clip: NonNegativeFloat | None = None
    """Clip scores to plus or minus this value, or with 0 not at all. Default: 5 if they are normalised."""
    missing_eos_penalty: NonNegativeFloat | None = None
    """Subtract this from the score of an unfinished completion. Default: 1, or 0 with the plain template."""
    ppo_gamma: Share = 1.0
    """Discount factor per token."""
    ppo_lambda: Share = 0.95
    """The lambda of generalised advantage estimation."""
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


class PtConfig(PtOptions):
    split_special_tokens: bool = False


class SftConfig(ChatConfig, LabelOptions, SftOptions, MetricOptions, GenerationOptions): ...


class RewardConfig(RewardOptions, MetricOptions): ...


class RmConfig(ChatConfig, PairOptions, RmOptions): ...


class DpoConfig(
    ChatConfig, LabelOptions, PairOptions, ImplicitRewardOptions, DpoOptions, ReferenceOptions
): ...


class KtoConfig(ChatConfig, PairOptions, ImplicitRewardOptions, KtoOptions, ReferenceOptions): ...


class DistillConfig(ChatConfig, DistillOptions, GenerationOptions): ...


class OnlineConfig(
    ChatConfig,
    PairOptions,
    ReferenceOptions,
    RewardConfig,
    RolloutOptions,
    VllmOptions,
    ToolOptions,
    GenerationOptions,
): ...


class PpoConfig(OnlineConfig, PpoOptions): ...


class GrpoConfig(OnlineConfig, GrpoOptions): ...


STAGE_CONFIGS: dict[str, type[Options]] = {
    "pt": PtConfig,
    "sft": SftConfig,
    "rm": RmConfig,
    "dpo": DpoConfig,
    "kto": KtoConfig,
    "ppo": PpoConfig,
    "grpo": GrpoConfig,
    "distill": DistillConfig,
}


def stages_with(option: str) -> list[str]:
    """Returns the stages that take an option. One that is in no stage's config is for all."""
    return [name for name, kind in STAGE_CONFIGS.items() if option in kind.model_fields] or [*STAGE_CONFIGS]
