"""Declares the options that choose which weights are trained."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llmtune.core.config.declaration import Markers, Methods, Options, Resume, Use
from llmtune.core.config.types import JsonObject, Names

_LORA, _ALL_BUT_PREFIX = Methods(("lora",)), Methods(("lora", "full", "freeze"))
_ANY_LORA = Methods(("lora", "hypernet"))


class TuningOptions(Options):
    """Tuning"""

    finetuning_type: Literal["lora", "oft", "full", "freeze", "prefix", "hypernet"] = "lora"
    """lora, oft, full, freeze (a few layers), prefix (P-tuning v2), or hypernet (a LoRA from a context)."""
    create_new_adapter: Annotated[bool, _LORA] = False
    """Keep every earlier adapter as it is, and train a new one on top."""
    loraplus_lr_ratio: Annotated[PositiveFloat | None, _LORA] = None
    """Train LoRA's B matrices at this many times the learning rate (LoRA+)."""
    new_special_tokens: Annotated[Names, _ALL_BUT_PREFIX] = []
    """Tokens to add to the vocabulary and train, separated by commas."""
    shift_attn: Annotated[bool, _ALL_BUT_PREFIX] = False
    """Train with LongLoRA's shifted sparse attention."""
    device_map: Annotated[Literal["auto"] | None, _LORA, Resume.FREE, Use.INFERENCE] = None
    """With auto, one process spreads the model's layers over all the GPUs."""
    pure_bf16: bool = False
    """Keep trained weights and optimizer state in bf16 too, rather than in fp32."""
    upcast_layernorm: bool = False
    """Keep the weights of frozen norms in fp32."""
    disable_dropout: bool = True
    """Switch off the model's own dropout, so that batching cannot change the result."""
    moe_aux_loss_coef: NonNegativeFloat | Literal["auto", "config"] = "auto"
    """Weight of the router loss. config is the model's own, which auto takes if pt or sft trains routers."""
    moe_aux_loss_scope: Literal["sequence", "micro_batch"] = "sequence"
    """What the router loss balances. With micro_batch, as in transformers, batching changes the result."""


class VisionOptions(Options):
    """Parts of a vision-language model"""

    markers: ClassVar[Markers] = (_ALL_BUT_PREFIX,)

    freeze_vision_tower: bool = True
    """With false, the image encoder is trained too: by LoRA under lora, and otherwise whole."""
    freeze_multi_modal_projector: bool = True
    """With false, the layers between the image encoder and the language model are trained too, whole."""
    freeze_language_model: bool = False
    """With true, only the other two parts can be trained."""

    @property
    def changed_parts(self) -> list[str]:
        """Lists the flags that differ from their defaults."""
        fields = VisionOptions.model_fields
        return [name for name, field in fields.items() if getattr(self, name) != field.default]


class LoraOptions(Options):
    """LoRA"""

    markers: ClassVar[Markers] = (_LORA,)

    lora_rank: Annotated[PositiveInt, _ANY_LORA] = 8
    """Rank of the update."""
    lora_expert_rank: NonNegativeInt | None = None
    """Rank on each of a mixture's experts, or 0 for none. Default: --lora_rank over the experts per token."""
    lora_alpha: Annotated[PositiveFloat | None, _ANY_LORA] = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    lora_target: Annotated[Names, Field(min_length=1), _ANY_LORA] = ["all"]
    """Names of the modules to adapt. all means every linear layer but lm_head, and a mixture's experts."""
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

    @property
    def trains_experts_by(self) -> str | None:
        """Names the flag that has a mixture's fused experts trained whole, if one does."""
        is_whole = any(name.rpartition(".")[2] == "experts" for name in self.additional_target)
        return "--additional_target experts" if is_whole else None


class OftOptions(Options):
    """Orthogonal fine-tuning"""

    markers: ClassVar[Markers] = (Methods(("oft",)),)

    oft_block_size: PositiveInt = 32
    """Size of the blocks of the rotation."""
    oft_target: Annotated[Names, Field(min_length=1)] = ["all"]
    """Names of the modules to adapt. all means every linear layer but lm_head."""


class FreezeOptions(Options):
    """Freezing"""

    markers: ClassVar[Markers] = (Methods(("freeze",)),)

    freeze_trainable_layers: int = 2
    """How many of the last layers to train. A negative number counts from the first layer."""
    freeze_trainable_modules: Annotated[Names, Field(min_length=1)] = ["all"]
    """Names of the modules in those layers to train."""
    freeze_extra_modules: Names = []
    """Names of modules to train wherever they are."""
    use_llama_pro: bool = False
    """Spread the trained layers evenly, as the blocks that LLaMA Pro has added to a model are."""


class PrefixOptions(Options):
    """Prefix tuning"""

    markers: ClassVar[Markers] = (Methods(("prefix",)),)

    pre_seq_len: PositiveInt | None = None
    """Length of the trained prefix, in tokens. Default: 32, or the length of the model's own prefix."""
    prefix_projection: bool = False
    """Train the prefix through a small network."""


class HypernetOptions(Options):
    """Hypernetwork"""

    markers: ClassVar[Markers] = (Methods(("hypernet",)),)

    hypernet_size: Annotated[PositiveInt, Field(multiple_of=32)] = 128
    """Width of the network that writes adapters. --lora_rank, --lora_alpha and --lora_target apply too."""
    hypernet_chunk_len: Annotated[int, Field(ge=4)] = 512
    """A longer context is read in chunks of up to this many tokens, and each adds --lora_rank to the rank."""


class TuningConfig(
    TuningOptions, VisionOptions, LoraOptions, OftOptions, FreezeOptions, PrefixOptions, HypernetOptions
):
    """Says which weights are trained, and how."""
