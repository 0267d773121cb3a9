"""Speeds up a CPU's linear layers for the few tokens of a decoding step."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from llmtune.models.kernels.fusing import replacing

_MOST_TOKENS, _BLOCK = 64, 64


def in_blocks(model: nn.Module) -> AbstractContextManager[None]:
    layers = (module for module in model.modules() if type(module) is nn.Linear and _suits(module.weight))
    return replacing(dict.fromkeys(layers, _forward))


def blocked_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL shares a thin product badly among threads, but a batch of the weight's blocks well."""
    tokens = inputs.shape[:-1].numel()
    if not (0 < tokens <= _MOST_TOKENS and _suits(weight)) or torch.is_autocast_enabled("cpu"):
        return linear(inputs, weight, bias)
    blocks = weight.view(-1, _BLOCK, weight.shape[1])
    products = torch.bmm(inputs.reshape(tokens, -1).expand(len(blocks), -1, -1), blocks.mT)
    output = products.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return output if bias is None else output + bias


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return blocked_linear(inputs, layer.weight, layer.bias)


def _suits(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and len(weight) % _BLOCK == 0
        and weight.is_contiguous()
    )
