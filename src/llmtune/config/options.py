"""The options of a training run. Each docstring is the option's help text."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmtune.config.data_options import (
    ChatOptions,
    DataOptions,
    LabelOptions,
    PairOptions,
    PtOptions,
    SftOptions,
)
from llmtune.config.model_options import HubOptions, ModelOptions
from llmtune.config.stage_options import (
    DpoOptions,
    GenerationOptions,
    GrpoOptions,
    PpoOptions,
    ReferenceOptions,
    RmOptions,
    RolloutOptions,
)
from llmtune.config.types import (
    JsonObject,
    Location,
    Names,
    Options,
    Scope,
)


class RunOptions(Options):
    """Run"""

    stage: str = "sft"
    """pt (pretraining on text), sft (fine-tuning on chats), rm (a reward model), dpo, ppo or grpo."""
    output_dir: Location | None = None
    """Where the run is saved."""
    overwrite_output_dir: bool = False
    """Replace the run that the output directory holds."""
    micro_batch_tokens: PositiveInt | None = None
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

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2 * self.lora_rank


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


class Config(
    RunOptions,
    ModelOptions,
    TuningOptions,
    LoraOptions,
    FreezeOptions,
    PrefixOptions,
    DataOptions,
    ChatOptions,
    LabelOptions,
    SftOptions,
    PtOptions,
    PairOptions,
    RmOptions,
    DpoOptions,
    ReferenceOptions,
    RolloutOptions,
    GenerationOptions,
    PpoOptions,
    GrpoOptions,
    HubOptions,
):
    """Every setting of a run."""

    trainer: dict[str, Any] = {}
    """The `transformers.TrainingArguments` that the user gave."""

    @property
    def trains_adapter(self) -> bool:
        return self.finetuning_type in ("lora", "prefix")

    @property
    def is_online(self) -> bool:
        """Whether the stage learns from the model's own answers."""
        return self.uses(RolloutOptions)

    def uses(self, group: type[Options]) -> bool:
        if group.also_with and getattr(self, group.also_with):
            return True
        return group.only_with is None or getattr(self, group.only_with[0]) in group.only_with[1]


GROUPS = tuple(group for group in Config.__bases__ if issubclass(group, Options))
