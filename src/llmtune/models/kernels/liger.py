"""RMSNorm, RoPE and SwiGLU as Liger's Triton kernels. Liger is imported only where they run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NORM, ROPE, SWIGLU = "RMSNorm", "RoPE", "SwiGLU"


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


def llama_norm(norm: Any, inputs: Tensor) -> Tensor:
    return _norm(inputs, norm.weight, norm.variance_epsilon, 0.0, "llama")


def gemma_norm(norm: Any, inputs: Tensor) -> Tensor:
    return _norm(inputs, norm.weight, norm.eps, 1.0, "gemma")


def _norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float, casting: str) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    in_place = False  # a residual connection may need the gradient that it would overwrite
    return LigerRMSNormFunction.apply(inputs, weight, epsilon, offset, casting, in_place)


def rope(
    stock: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Rotates [batch, heads, tokens, dim]. Any call but the usual one goes to the `stock` function."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    if args or kwargs or query.ndim != 4 or cos.shape != (1, *query.shape[2:]):
        return stock(query, key, cos, sin, *args, **kwargs)
    # Triton launches on the current device, and a model's layers may be on several.
    with torch.cuda.device(query.device if query.is_cuda else -1):
        query, key = LigerStridedRopeFunction.apply(
            query.transpose(1, 2), key.transpose(1, 2), cos[0], sin[0], None, 1
        )
    return query.transpose(1, 2), key.transpose(1, 2)


def gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(inputs), mlp.up_proj(inputs)))


def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    """Computes silu(gate) * value, outside autograd."""
    from liger_kernel.ops.swiglu import swiglu_forward

    return swiglu_forward(gate, value)[2]


def swiglu_gradients(gate: Tensor, value: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `gate` and `value` with their gradients."""
    from liger_kernel.ops.swiglu import swiglu_backward

    return swiglu_backward(gate, value, gradient.contiguous())
