"""Computes a CPU's matrix products with oneDNN, where torch would choose a slower way."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from llmtune.core import compat
from llmtune.distributed.precision import has_fast_bf16

SMALLEST_WEIGHT = 2**16  # entries; below this, the call takes longer than the product
_FEATURES = torch.cpu.get_capabilities()
# torch gives fp32 to MKL, which leaves AVX-512 unused on AMD's processors. Only those have SSE4a.
_BEATS_MKL = bool(_FEATURES.get("avx512_f") and _FEATURES.get("sse4a"))


@cache
def takes(dtype: torch.dtype) -> bool:
    """Tells whether oneDNN is fast in this type here, and agrees with torch, also on a prepacked weight."""
    is_fast = has_fast_bf16(on_cpu=True) if dtype == torch.bfloat16 else dtype == torch.float32
    if not (is_fast and _FEATURES.get("avx2")):
        return False
    inputs, weight = (torch.arange(size * 32, device="cpu").view(-1, 32) % 5 - 2 for size in (3, 24))
    expected, inputs, weight = (tensor.to(dtype) for tensor in (inputs @ weight.T, inputs, weight))
    try:
        layouts = weight, weight.T.contiguous().T, compat.onednn_prepacked(weight)
        return all(compat.onednn_linear(inputs, layout, None).equal(expected) for layout in layouts)
    except (AttributeError, RuntimeError):  # torch was built without it
        return False


def suits(weight: Tensor) -> bool:
    """A subclass, such as a traced or a quantized tensor, must see torch's own operators."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return _BEATS_MKL and is_plain and weight.numel() >= SMALLEST_WEIGHT and takes(torch.float32)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `linear`. oneDNN's operator has no gradient, and ignores autocast."""
    is_plain = type(inputs) is Tensor and inputs.dtype == torch.float32 and inputs.numel()
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not (is_plain and suits(weight)):
        return linear(inputs, weight, bias)
    return compat.onednn_linear(inputs, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.add_(product(left, right.T)) if suits(right) else total.addmm_(left, right)


def linear_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return product(inputs, layer.weight, layer.bias)
