"""Estimates the bytes that a model keeps of each token for the backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from llmtune.core import compat
from llmtune.distributed.precision import Precision
from llmtune.models.kernels.attention import PLAIN, PORTABLE, Kernel
from llmtune.models.kernels.formulas import is_swiglu
from llmtune.models.methods.method import Method


class Footprint(NamedTuple):
    """Says how the layers are computed, which decides what they keep."""

    is_fused: bool = False  # plain LoRA on a SwiGLU
    is_lean: bool = False  # that too, with Liger's operators and a GPU's attention kernel
    is_quadratic: bool = False  # attention keeps its weights


def footprint_of(
    model: PreTrainedModel,
    method: Method,
    kernels: Sequence[Kernel],
    has_liger: bool,
    is_whole: bool,
    device: torch.device,
) -> Footprint:
    """Predicts how the layers are computed. With no `kernels`, batches are padded and use stock attention."""
    text = model.config.get_text_config()
    has_dropout = any(getattr(text, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    present = {
        "softcap": getattr(text, "attn_logit_softcapping", None),
        "sinks": any(name.endswith("sinks") for name, _ in model.named_parameters()),
        "dropout": has_dropout and not method.config.disable_dropout,
    }
    features = {name for name, is_present in present.items() if is_present}
    kernel = next((kernel for kernel in kernels if kernel.allows(features) and not kernel.barred), None)
    is_quadratic = kernel is PLAIN if kernels else compat.attention_implementation(model.config) == "eager"
    is_quadratic |= device.type == "mps"  # where SDPA keeps the weights for its backward pass too
    is_fused = method.is_fusable and is_whole and any(map(is_swiglu, model.modules()))
    is_lean = is_fused and has_liger and kernel not in (None, *PORTABLE) and not experts_per_token(text)
    return Footprint(is_fused, is_lean, is_quadratic)


def bytes_per_token(
    config: PreTrainedConfig, precision: Precision, checkpointing: bool, is_fused: bool = False
) -> int:
    """Gives a rough estimate for any transformer, without its attention weights."""
    hidden, layers = hidden_size(config), layer_count(config)
    numbers = 12 * hidden + (2 if is_fused else 5) * _inner_size(config)
    layer = numbers * precision.compute.itemsize + 8 * hidden  # norms work in fp32
    return layers * hidden * 4 + 2 * layer if checkpointing else layers * layer


def lean_bytes_per_token(config: PreTrainedConfig, precision: Precision, checkpointing: bool) -> int:
    """Counts the tensors that the lean path keeps, and one layer more for the gradients in flight."""
    hidden, layers, heads = hidden_size(config), layer_count(config), config.num_attention_heads
    dim = getattr(config, "head_dim", None) or hidden // heads
    # Queries and keys before and after their norms, the values, and the attention's output.
    states = 3 * dim * (heads + getattr(config, "num_key_value_heads", heads))
    layer = 4 * hidden + states + 2 * _inner_size(config)  # with both sides of two norms, the gate and the up
    numbers = layers * hidden + 2 * layer if checkpointing else (layers + 1) * layer
    return numbers * precision.compute.itemsize


def attention_weight_bytes(
    config: PreTrainedConfig, precision: Precision, checkpointing: bool, keys: int
) -> int:
    """Plain attention keeps, for each head and key, a weight in fp32 and two numbers in the compute type."""
    layer = getattr(config, "num_attention_heads", 32) * keys * (4 + 2 * precision.compute.itemsize)
    return layer * (2 if checkpointing else layer_count(config))


def layer_count(config: PreTrainedConfig) -> int:
    return getattr(config, "num_hidden_layers", 32)


def hidden_size(config: PreTrainedConfig) -> int:
    return getattr(config, "hidden_size", 1024)


def experts_per_token(config: PreTrainedConfig) -> int:
    return getattr(config, "num_experts_per_tok", None) or 0


def _inner_size(config: PreTrainedConfig) -> int:
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden_size(config)
    if experts := experts_per_token(config):
        return experts * (getattr(config, "moe_intermediate_size", None) or inner)
    return inner
