"""The options that find and load a model, in any command. Each docstring is the option's help text."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from llmtune.config.types import Location, Locations, Options, Source, whole_number

_SWITCH = {"true": "fa2", "false": "disabled"}


def _kernel(value: Any) -> Any:
    return _SWITCH.get(str(value).lower(), value)


class ModelOptions(Options):
    """Model"""

    model_name_or_path: Source
    """A Hub name, a model folder, a run or a checkpoint."""
    model_revision: str | None = None
    """A branch, tag or commit of a Hub model."""
    adapter_name_or_path: Locations = []
    """Adapters for this model, oldest first and separated by commas. Training continues the last."""
    tokenizer_name_or_path: Source = None
    """The tokenizer, if it is not the model's."""
    use_fast_tokenizer: bool = True
    """With false, SentencePiece itself tokenizes, where the model has such a file."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    use_kernels: bool = False
    """Let transformers download kernels from the Hub, and run them."""
    cache_dir: Location | None = None
    """Where downloads, converted models and tokenized data are kept. Default: Hugging Face's cache."""
    hub_token: Annotated[str | None, Field(repr=False)] = None
    """For private and gated models, and uploads. Default: HF_TOKEN, or that of `hf auth login`."""
    cutoff_len: Annotated[int, Field(ge=2)] | None = None
    """Tokens in the longest sequence. Default: 2048, or the model's length if that is less."""
    rope_scaling: Literal["linear", "dynamic", "yarn", "llama3"] | None = None
    """Stretch the model's positions to --cutoff_len: linear, dynamic, yarn or llama3."""
    rope_factor: Annotated[float, Field(gt=1)] | None = None
    """Stretch them by this factor instead."""
    flash_attn: Annotated[Literal["auto", "fa2", "sdpa", "disabled"], BeforeValidator(_kernel)] = "auto"
    """The attention kernel: auto, fa2 (or true), sdpa, or disabled (or false) for plain attention."""
    quantization_bit: Annotated[Literal[0, 4, 8], BeforeValidator(whole_number)] | None = None
    """Keep the frozen weights in 4 or 8 bits; 0 does not. Default: as the model's run did."""
    quantization_type: Literal["nf4", "fp4"] | None = None
    """The 4-bit type: nf4 or fp4. Default: nf4."""
    double_quantization: bool | None = None
    """In 4 bits, quantize the scales too. Default: true."""
    quantize_experts: bool | None = None
    """In 4 bits, quantize fused experts too. Default: as the model's 4-bit run did, or else true."""


class HubOptions(Options):
    """Uploading"""

    push_to_hub: bool = False
    """Upload the result to the Hugging Face Hub."""
    hub_model_id: str | None = None
    """Its repository. Default: the folder's name."""
    hub_private_repo: bool | None = None
    """Whether a new repository is private. Default: as the account says."""
    hub_revision: str | None = None
    """The branch to upload to."""
