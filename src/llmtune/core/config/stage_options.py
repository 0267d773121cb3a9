"""Declares the groups of options that several stages or commands share. A stage takes only some of them."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.declaration import Markers, Needs, Options, Resume, Saved, Use
from llmtune.core.config.types import (
    Bits,
    Callables,
    Functions,
    JsonObject,
    Location,
    Locations,
    Names,
    Pattern,
    comma_list,
)


class LabelOptions(Options):
    """Labels"""

    train_on_prompt: Annotated[bool, Use.LOSS] = False
    """Put the next-token loss on the whole chat, not only on the completions."""


class NextTokenOptions(Options):
    """Next-token loss"""

    label_smoothing_factor: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each target's weight that is spread over the whole vocabulary."""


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
    """FILE.py:NAME, MODULE.NAME, a reward of trl, or a metric such as math; or several, with commas."""
    reward_weights: Annotated[list[float], BeforeValidator(comma_list), Use.COMPLETING] = []
    """A weight for each reward model and then each function. The reward is their sum. Default: 1 each."""


class RolloutOptions(Options):
    """Rollouts"""

    temperature: PositiveFloat = 1.0
    """The sampling temperature. It applies to every probability in the loss too."""


class VllmOptions(Options):
    """Rollouts on vLLM servers"""

    markers: ClassVar[Markers] = (Saved.IF_GIVEN,)

    rollout_engine: Annotated[Literal["native", "vllm"], Resume.FREE, Use.PREDICT] = "native"
    """native samples in llmtune's own processes, and vllm on vLLM servers, which it starts and ends."""
    vllm_gpus: Annotated[NonNegativeInt, Resume.FREE] = 0
    """Number of each machine's GPUs that are for vLLM alone. With 0, it takes turns with training on all."""
    vllm_tensor_parallel_size: Annotated[PositiveInt, Resume.FREE, Use.PREDICT] = 1
    """Number of GPUs that one server divides the model among."""
    vllm_config: Annotated[JsonObject, Resume.FREE, Use.PREDICT] = {}
    """More flags of `vllm serve`, as JSON, such as {"gpu_memory_utilization": 0.4}."""
    vllm_server_url: Annotated[Names, Resume.FREE] = []
    """The URL of a vLLM server that you run yourself; or several, separated by commas."""
    vllm_server_timeout: Annotated[PositiveFloat, Resume.FREE] = 600
    """The run saves and stops once a server has been unavailable for this many seconds."""
    vllm_importance_sampling_cap: Annotated[float, Field(ge=1), Resume.ADJUSTABLE] = 2.0
    """A token's loss is weighted by the trainer's probability over the server's, up to this value."""
    overlap_rollouts: Annotated[bool, Resume.FREE] = False
    """Sample the next rollout during the step before it, with weights that are one step old."""

    @property
    def vllm_shares_gpus(self) -> bool:
        return self.rollout_engine == "vllm" and not (self.vllm_server_url or self.vllm_gpus)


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
    """The most completions that a process generates at once. Default: 256 on a GPU, and 64 on a CPU."""
    ds3_gather_for_generation: Annotated[bool, Resume.FREE, Saved.IF_GIVEN] = True
    """Under ZeRO-3 and FSDP, gather the whole model to generate. With false, gather one layer at a time."""


class GradingConfig(ChatConfig, LabelOptions, SftOptions, MetricOptions, GenerationOptions): ...


class RewardConfig(RewardOptions, MetricOptions): ...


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
