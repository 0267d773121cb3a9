"""Finds fused experts, which keep each projection of all experts in one tensor [experts, ., .]."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig

from llmtune.errors import UsageError
from llmtune.models.kernels.experts import adapter_forward, experts_forward, is_supported
from llmtune.models.loading.layered import skeleton

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk")


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the fused tensors by name. Most libraries miss them, because they are not linear layers."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, weight in module.named_parameters(recurse=False)
        if len(shape_of(weight)) == 3
    }


def expert_sizes(config: PreTrainedConfig) -> list[int]:
    """Counts the numbers in each fused tensor, without loading any weights."""
    if type(config) not in MODEL_MAPPING:
        return []
    model = skeleton(AutoModel, config, trust_remote_code=False)
    return [weight.numel() for weight in fused_experts(model).values()]


def experts_per_token(config: PreTrainedConfig) -> int:
    """Returns 0 for a model that is no mixture."""
    text = config.get_text_config()
    count = next(filter(None, (getattr(text, name, None) for name in _TOP_K_NAMES)), 0)
    return max(count) if isinstance(count, list) else count


@contextmanager
def adapting_experts(model: nn.Module) -> Iterator[None]:
    """Lets peft put an adapter on 4-bit experts in the block, and has it computed from its factors after."""
    packed = [weight for weight in fused_experts(model).values() if hasattr(weight, "quant_state")]
    for weight in packed:
        vars(weight)["ds_shape"] = shape_of(weight)  # where peft looks for a shape that is not the tensor's
    try:
        yield
    finally:
        for weight in packed:
            del vars(weight)["ds_shape"]
    compute_from_factors(model)


def compute_from_factors(model: nn.Module) -> None:
    """Replaces peft's forward pass on experts, which builds W + BA and keeps it for the backward pass."""
    for layer in model.modules():
        if not isinstance(layer, ParamWrapper):
            continue
        if is_supported(experts := layer.get_base_layer()):
            layer.forward = partial(adapter_forward, layer)
            experts.forward = partial(experts_forward, experts)
        elif hasattr(layer.get_param(), "quant_state"):
            raise UsageError(
                f"LoRA cannot adapt {type(experts).__name__} in 4 bits. Add --quantize_experts false."
            )


def shape_of(weight: nn.Parameter) -> torch.Size:
    """Returns the shape that a weight had before bitsandbytes packed it, or ZeRO-3 sharded it."""
    packed = getattr(weight, "quant_state", None)
    return packed.shape if packed else getattr(weight, "ds_shape", weight.shape)
