"""The options of a training run. Each docstring is the option's help text."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmtune.config.data_options import ChatOptions, DataOptions, PairOptions, PtOptions, SftOptions
from llmtune.config.model_options import HubOptions, ModelOptions
from llmtune.config.types import (
    Bits,
    JsonObject,
    Location,
    Names,
    Options,
    Scope,
    Share,
)


class RunOptions(Options):
    """Run"""

    stage: str = "sft"
    """pt (pretraining on text), sft (supervised fine-tuning on chats), rm (a reward model) or ppo."""
    output_dir: Location | None = None
    """Where the run is saved."""
    overwrite_output_dir: bool = False
    """Replace the run that the output directory holds."""
    max_tokens_per_row: PositiveInt | None = None
    """Tokens in one forward pass. It decides memory, never the result. Default: chosen for the hardware."""
    packing: bool = True
    """Lay sequences into packed rows. With false they are padded."""
    logging_dir: Location | None = None
    """Where TensorBoard's files go. Default: runs/ in the output directory."""
    plot_loss: bool = False
    """Also save the loss curves as training_loss.png."""
    wandb_tags: Names = []
    """Tags of the Weights & Biases run, which also takes --project and --run_name."""


class TuningOptions(Options):
    """Tuning"""

    finetuning_type: Literal["lora", "full", "freeze", "prefix"] = "lora"
    """lora trains an adapter; full, every weight; freeze, a few layers; prefix is P-tuning v2."""
    create_new_adapter: bool = False
    """Keep every earlier adapter as it is, and train a new one on top."""
    new_special_tokens: Names = []
    """Tokens to add to the vocabulary and train, separated by commas."""
    shift_attn: bool = False
    """Train with LongLoRA's shifted sparse attention."""
    device_map: Literal["auto"] | None = None
    """auto spreads a LoRA model's layers over all the GPUs, in one process."""
    pure_bf16: bool = False
    """Keep trained weights and optimizer state in bf16 too, rather than in fp32."""
    upcast_layernorm: bool = False
    """Keep the weights of frozen norms in fp32."""
    disable_dropout: bool = True
    """Switch off the model's own dropout, so that batching cannot change the result."""
    moe_aux_loss_coef: NonNegativeFloat | None = None
    """Weight of a mixture-of-experts model's router loss. Default: the model's own."""


class LoraOptions(Options):
    """LoRA"""

    only_with: ClassVar[Scope] = ("finetuning_type", ("lora",))

    lora_rank: PositiveInt = 8
    """Rank of the update."""
    lora_alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    lora_target: Annotated[Names, Field(min_length=1)] = ["all"]
    """Names of the modules to adapt. all means every linear layer but the output head."""
    additional_target: Names = []
    """Names of modules to train whole, and save with the adapter."""
    use_dora: bool = False
    """Train each weight's magnitude apart from its direction (DoRA)."""
    use_rslora: bool = False
    """Scale by alpha over the square root of the rank (rsLoRA)."""
    lora_config: JsonObject = {}
    """Any other fields of peft's LoraConfig, as JSON."""


class FreezeOptions(Options):
    """Freezing"""

    only_with: ClassVar[Scope] = ("finetuning_type", ("freeze",))

    freeze_trainable_layers: int = 2
    """How many of the last layers to train; if negative, of the first."""
    freeze_trainable_modules: Annotated[Names, Field(min_length=1)] = ["all"]
    """Names of the modules in those layers to train."""
    freeze_extra_modules: Names = []
    """Names of modules to train wherever they are."""


class PrefixOptions(Options):
    """Prefix tuning"""

    only_with: ClassVar[Scope] = ("finetuning_type", ("prefix",))

    pre_seq_len: PositiveInt | None = None
    """Trained positions before every sequence. Default: 32, or as many as the model's prefix has."""
    prefix_projection: bool = False
    """Train the prefix through a small network."""


class RmOptions(Options):
    """Reward modelling"""

    only_with: ClassVar[Scope] = ("stage", ("rm",))

    center_rewards_coefficient: NonNegativeFloat = 0.0
    """Weight of a loss that keeps the mean of a pair's scores near zero."""


class RolloutOptions(Options):
    """Rollouts"""

    only_with: ClassVar[Scope] = ("stage", ("ppo",))

    reward_model: Location | None = None
    """A run of --stage rm, or any sequence-classification model."""
    reward_label: str | None = None
    """The class to reward, by name or number, if that model has several."""
    reward_model_quantization_bit: Bits | None = None
    """Load the reward model in 4 or 8 bits."""
    reward_model_device: str | None = None
    """Another device for the reward model, such as cpu or cuda:1."""
    reward_function: Location | Callable[..., Any] | None = None
    """FILE.py:NAME, a function of prompts, completions and other columns. It adds to any reward model."""
    ref_model: Location | None = None
    """The model that KL is measured against. Default: the policy as it starts."""
    ref_model_quantization_bit: Bits | None = None
    """Load the reference in 4 or 8 bits."""
    ref_model_device: str | None = None
    """Another device for the reference."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of every probability in the loss."""


class GenerationOptions(Options):
    """Generation"""

    only_with: ClassVar[Scope] = ("stage", ("ppo",))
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


class Config(
    RunOptions,
    ModelOptions,
    TuningOptions,
    LoraOptions,
    FreezeOptions,
    PrefixOptions,
    DataOptions,
    ChatOptions,
    SftOptions,
    PtOptions,
    PairOptions,
    RmOptions,
    RolloutOptions,
    GenerationOptions,
    PpoOptions,
    HubOptions,
):
    """Every setting of a run."""

    trainer: dict[str, Any] = {}
    """The `transformers.TrainingArguments` that the user gave."""

    @property
    def trains_adapter(self) -> bool:
        return self.finetuning_type in ("lora", "prefix")

    def uses(self, group: type[Options]) -> bool:
        if group.also_with and getattr(self, group.also_with):
            return True
        return group.only_with is None or getattr(self, group.only_with[0]) in group.only_with[1]


GROUPS = tuple(group for group in Config.__bases__ if issubclass(group, Options))
