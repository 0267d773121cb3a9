"""Finds fused experts, which keep each projection of all experts in one tensor [experts, ., .]."""

import torch
from torch import nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig

from llmtune.models.loading.layered import skeleton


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


def shape_of(weight: nn.Parameter) -> torch.Size:
    """Returns the shape that a weight had before bitsandbytes packed it, or ZeRO-3 sharded it."""
    packed = getattr(weight, "quant_state", None)
    return packed.shape if packed else getattr(weight, "ds_shape", weight.shape)
