"""Declares the options that find, load and upload a model, and the configs that are made of them."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from llmtune.core.config.declaration import Markers, Needs, Options, Resume, Saved, Use
from llmtune.core.config.types import JsonObject, Location, Locations, Source, whole_number

_SWITCH = {"true": "fa2", "false": "disabled"}


def _kernel(value: Any) -> Any:
    return _SWITCH.get(str(value).lower(), value)


Attention = Annotated[Literal["auto", "fa2", "sdpa", "disabled"], BeforeValidator(_kernel)]


class ModelOptions(Options):
    """Model"""

    markers: ClassVar[Markers] = (Use.INFERENCE | Use.EXPORT | Use.SERVE,)

    model_name_or_path: Annotated[Source, Resume.BY_CONTENT]
    """A Hub name, a model folder, a run or a checkpoint."""
    model_revision: Annotated[str | None, Resume.FREE] = None
    """A branch, tag or commit of a Hub model."""
    adapter_name_or_path: Annotated[Locations, Resume.FREE] = []
    """Adapters for this model, oldest first and separated by commas. Training continues the last one."""
    ptuning_checkpoint: Annotated[Location | None, Resume.FREE, Use.INFERENCE] = None
    """A checkpoint of ChatGLM's own P-tuning v2, to load as a prefix. It implies --finetuning_type prefix."""
    ignore_value_head: Annotated[bool, Resume.FREE] = False
    """Take another tool's model as a language model although it has a value head, as a PPO policy does."""
    tokenizer_name_or_path: Annotated[Source, Resume.FREE] = None
    """The tokenizer, if it is not the model's."""
    use_fast_tokenizer: Annotated[bool, Resume.FREE, Use.INFERENCE] = True
    """With false, SentencePiece itself tokenizes, if the model has a SentencePiece file."""
    trust_remote_code: Annotated[bool, Resume.FREE] = False
    """Run the Python code that comes with the model."""
    use_kernels: Annotated[bool, Resume.FREE] = False
    """Let transformers download kernels from the Hub, and run them."""
    cache_dir: Annotated[Location | None, Resume.FREE] = None
    """Where downloads, converted models and tokenized data are kept. Default: Hugging Face's cache."""
    hub: Annotated[Literal["huggingface", "modelscope"] | None, Resume.FREE] = None
    """Where names are looked up: huggingface, or modelscope. Default: that one if USE_MODELSCOPE_HUB is 1."""
    hub_token: Annotated[str | None, Field(repr=False), Resume.FREE, Saved.NEVER] = None
    """The token for private or gated models and uploads. Default: HF_TOKEN, or that of `hf auth login`."""
    cutoff_len: Annotated[int, Field(ge=2)] | None = None
    """Maximum length of a sequence, in tokens. Default: 2048, or the model's length if that is less."""
    rope_scaling: Literal["linear", "dynamic", "yarn", "llama3"] | None = None
    """Extend the model's context to --cutoff_len with linear, dynamic, yarn or llama3 RoPE scaling."""
    rope_factor: Annotated[Annotated[float, Field(gt=1)] | None, Needs("rope_scaling")] = None
    """Extend the context by this factor instead."""
    flash_attn: Annotated[Attention, Resume.FREE, Use.INFERENCE] = "auto"
    """The attention kernel: auto, fa2 (or true), sdpa, or disabled (or false) for plain attention."""
    quantization_bit: Annotated[Literal[0, 4, 8], BeforeValidator(whole_number)] | None = None
    """Quantize the frozen weights to 4 or 8 bits, or with 0 not at all. Default: as the model's run did."""
    quantization_type: Literal["nf4", "fp4"] | None = None
    """The 4-bit type: nf4 or fp4. Default: nf4."""
    double_quantization: bool | None = None
    """In 4 bits, quantize the scales too. Default: true."""
    quantize_experts: bool | None = None
    """In 4 bits, quantize fused experts too. Default: as the model's 4-bit run did, or else true."""


class ImageOptions(Options):
    """Images"""

    markers: ClassVar[Markers] = (Use.RECORDS | Use.CHAT,)

    image_max_pixels: PositiveInt | None = None
    """Scale larger images down to this many pixels. Default: as the model's run or processor does."""
    image_min_pixels: PositiveInt | None = None
    """Scale smaller images up to this many pixels. Default: as the model's run or processor does."""
    processor_kwargs: JsonObject = {}
    """Settings of the model's processor as JSON, such as {"do_image_splitting": false}. They are saved."""
    fetch_image_urls: Annotated[bool, Resume.FREE, Saved.IF_GIVEN] = False
    """Download the images that the data gives as URLs."""


class HubOptions(Options):
    """Uploading"""

    markers: ClassVar[Markers] = (Use.EXPORT, Resume.FREE, Saved.NEVER)

    push_to_hub: bool = False
    """Upload the result to the Hugging Face Hub."""
    hub_model_id: Annotated[str | None, Needs("push_to_hub")] = None
    """The repository to upload to. Default: the folder's name."""
    hub_private_repo: Annotated[bool | None, Needs("push_to_hub")] = None
    """Whether a new repository is private. Default: the account's setting."""
    hub_revision: Annotated[str | None, Needs("push_to_hub")] = None
    """The branch to upload to."""


class LoaderConfig(ModelOptions, ImageOptions):
    """Says which model to load. The further fields are what the loader must know about a training run."""

    train_from_scratch: bool = False
    trains_adapter: bool = False
    has_value_head: bool = False  # which takes the place of its lm_head
    trains_experts_by: str | None = None  # the flag that asks for it
    has_4_bit_auxiliary: bool = False  # a reference or a reward model
    resumed_run: Path | None = None


class HardwareConfig(Options):
    """Says on which device, in which precision and with which kernels a model computes."""

    use_cpu: bool = False
    bf16: bool | None = None
    fp16: bool | None = None
    pure_bf16: bool = False
    has_deepspeed: bool = False
    use_liger_kernel: bool | None = None
    flash_attn: Attention = "auto"
    device_map: Literal["auto"] | None = None
    packing: bool = True
