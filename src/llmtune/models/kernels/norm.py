"""Computes a frozen RMSNorm with fewer passes over memory, and keeps less for the backward pass."""

from typing import Any

import torch
from torch import Tensor


def frozen_norm_forward(norm: Any, inputs: Tensor) -> Tensor:
    if not inputs.requires_grad:  # in a decoding step, autograd's wrapper takes longer than the norm
        return _normed(inputs, norm.weight, norm.variance_epsilon)[0]
    return _FrozenNorm.apply(inputs, norm.weight, norm.variance_epsilon)


def _normed(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = inputs.float()
    scale = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return weight * (wide * scale).to(inputs.dtype), scale


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scale = _normed(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, scale = ctx.saved_tensors
        grad, wide = (gradient * weight).float(), inputs.float()
        along = (grad * wide).mean(-1, keepdim=True) * scale.square()  # the part that rescaling undoes
        return grad.addcmul_(wide, along, value=-1).mul_(scale).to(inputs.dtype), None, None
