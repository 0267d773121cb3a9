"""Lets transformers download kernels from the Hub only with `--use_kernels`, because they are code."""

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.integrations.hub_kernels import is_kernel
from transformers.utils import is_flash_attn_2_available

from llmtune.core import compat
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.quantization import stored_format

# On an accelerator, transformers has no code of its own to compute with weights that are stored like this.
_FORMATS = ("fp8", "fbgemm_fp8", "nvfp4", "eetq", "metal")


def refuse_hub_kernels(config: PreTrainedConfig, requested: str | None, name: str) -> None:
    """Refuses a model for which transformers would download a kernel in spite of `use_kernels=False`.

    `asked` is the attention implementation that the user chose, if any.
    """
    attention = requested or compat.attention_implementation(config)
    method = stored_format(config)
    if is_kernel(attention) or (attention == "flash_attention_2" and not _takes_flash_attn(config)):
        remedy = "--flash_attn auto" if requested else "--flash_attn disabled"
        what = f"attention ({attention})"
    elif (experts := compat.experts_implementation(config)) in ("deepgemm", "sonicmoe"):
        what, remedy = f"experts ({experts})", "a config.json without experts_implementation"
    elif method in _FORMATS and torch.accelerator.is_available():
        what, remedy = f"{method} weights", "the model's unquantized release"
    else:
        return
    raise UsageError(
        f"For the {what} of {name}, transformers would download a kernel from the Hub and run it. "
        f"Add --use_kernels to allow that, or use {remedy}."
    )


def use_hub_kernels(model: PreTrainedModel) -> None:
    """Replaces the layers for which the Hub has a kernel on the model's device."""
    try:
        model.set_use_kernels(True)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"--use_kernels cannot get its kernels from the Hub: {first_line(error)}\n"
            "Without the flag, the model runs on transformers' own code."
        ) from error


def _takes_flash_attn(config: PreTrainedConfig) -> bool:
    kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    only = compat.flash_implementations(kind)
    return is_flash_attn_2_available() and (only is None or "flash_attention_2" in only)
