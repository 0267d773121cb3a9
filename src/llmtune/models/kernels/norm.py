"""Computes a frozen RMSNorm with fewer passes over memory, and keeps less for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm


def frozen_norm_forward(norm: Any, inputs: Tensor) -> Tensor:
    if not inputs.requires_grad:  # in a decoding step, autograd's wrapper takes longer than the norm
        return norm.weight * rms_norm(inputs, inputs.shape[-1:], eps=norm.variance_epsilon).to(inputs.dtype)
    return _FrozenNorm.apply(inputs, norm.weight, norm.variance_epsilon)


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = inputs.float()
        scale = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return weight * (wide * scale).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, scale = ctx.saved_tensors
        grad, wide = (gradient * weight).float(), inputs.float()
        along = (grad * wide).mean(-1, keepdim=True) * scale.square()  # the part that rescaling undoes
        return grad.addcmul_(wide, along, value=-1).mul_(scale).to(inputs.dtype), None, None
