"""Computes a mixture's fused experts by grouped matrix products, with LoRA's factors and on 4-bit weights.

A token has a row for each of its experts, and the rows are sorted by expert. A row x of expert e becomes

    x W[e] + (x A[e]ᵀ) B[e],    W [experts, in, out], A [experts, rank, in], B [experts, rank, out].

Neither W + AᵀB nor a dequantized W is kept, and no shape depends on the routing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

from llmtune.core import compat
from llmtune.models.kernels.lora import active_adapters

_BLOCK_RANK, _ALIGNMENT = 32, 8  # the rows of a grouped product's operands must be multiples of 16 bytes
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class ExpertFactors(NamedTuple):
    down: Tensor  # [experts, rank, in]
    up: Tensor  # [experts, rank, out]


def is_supported(experts: nn.Module) -> bool:
    """Tells whether a module is of transformers' experts interface or Llama 4's, in floats or in 4 bits."""
    if not (hasattr(experts, "has_gate") or type(experts).__name__ == "Llama4TextExperts"):
        return False
    weight = getattr(experts, "down_proj", None)
    return isinstance(weight, Tensor) and (weight.dtype in _FLOATS or hasattr(weight, "quant_state"))


def is_transposed(experts: nn.Module) -> bool:
    """Tells whether the weights are stored as [experts, in, out]. Llama 4's are, and do not say so."""
    return getattr(experts, "is_transposed", True)


def factors_of(layer: ParamWrapper) -> ExpertFactors:
    """Reads peft's A [experts x rank, .] and B [., rank x experts], scaled and joined over the adapters."""
    count, names = layer.num_experts, active_adapters(layer)
    a = [layer.lora_A[name].weight.unflatten(0, (count, -1)) * layer.scaling[name] for name in names]
    b = [layer.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 1, 0) for name in names]
    if hasattr(layer.get_base_layer(), "is_transposed"):
        return ExpertFactors(torch.cat(a, 1), torch.cat(b, 1))
    return ExpertFactors(torch.cat(b, 1), torch.cat(a, 1))  # peft takes Llama 4's inputs for its outputs


def adapter_forward(
    layer: ParamWrapper, *args: Tensor, factors: Mapping[str, ExpertFactors] | None = None
) -> Tensor:
    """peft nests a wrapper for each tensor. Each reads its own weights, which ZeRO-3 gathers for its call."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if active_adapters(layer) and not (layer.disable_adapters or layer.merged):
        factors = {**(factors or {}), layer.parameter_name: factors_of(layer)}
    return layer.base_layer(*args, factors=factors)


@torch.compiler.disable  # inductor has grouped products only for bf16
def experts_forward(
    experts: Any, hidden: Tensor, *routes: Tensor, factors: Mapping[str, ExpertFactors] | None = None
) -> Tensor:
    """Takes the states [tokens, hidden], and each token's experts and their weights, [tokens, top_k]."""
    if not (factors or hasattr(experts.down_proj, "quant_state")):
        return type(experts).forward(experts, hidden, *routes)
    project = partial(_project, experts, factors or {})
    if not routes:  # Llama 4 gives all tokens to each expert in turn
        ids = torch.arange(len(hidden), device=hidden.device) // (len(hidden) // experts.num_experts)
        gate_up = project("gate_up_proj", ids, hidden, torch.clone)
        return project("down_proj", ids, gate_up, partial(_gated, experts.act_fn))

    top_k_index, top_k_weights = routes
    ids, order = top_k_index.flatten().sort()
    first, activate = (
        ("gate_up_proj", compat.experts_gate(experts)) if experts.has_gate else ("up_proj", experts.act_fn)
    )
    inner = project(first, ids, hidden, partial(_to_rows, order.argsort().view_as(top_k_index)))
    rows = project("down_proj", ids, inner, activate)
    if getattr(experts, "has_post_expert_norm", False):
        rows = compat.post_expert_norm(experts)(rows, ids)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights[..., None].to(rows.dtype)).sum(1).to(hidden.dtype)


def _gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up


def _to_rows(positions: Tensor, hidden: Tensor) -> Tensor:
    """Copies each token to its rows. The gradient of a gather would need atomic sums, in no fixed order."""
    rows = hidden.new_empty(positions.numel(), hidden.shape[1])
    return rows.index_put_((positions,), hidden[:, None])


def _project(
    experts: Any,
    factors: Mapping[str, ExpertFactors],
    name: str,
    ids: Tensor,
    source: Tensor,
    to_rows: Callable[[Tensor], Tensor],
) -> Tensor:
    """Applies one of the experts' tensors to `to_rows(source)`, whose sorted experts are `ids`."""
    weight = getattr(experts, name)
    state = getattr(weight, "quant_state", None)
    dtype = experts.compute_dtype if state else weight.dtype
    bounds = torch.arange(1, experts.num_experts + 1, device=ids.device, dtype=ids.dtype)
    groups = _Groups(ids, torch.searchsorted(ids, bounds, out_int32=True))
    blocks = _in_blocks(factors[name], ids, dtype) if name in factors else (None, None, None)
    projection = _Projection(groups, to_rows, state, dtype, is_transposed(experts))
    output = _GroupedLora.apply(projection, source, weight, *blocks)
    if getattr(experts, "has_bias", False):
        output = output.add_(getattr(experts, f"{name}_bias")[ids])
    return output


def _in_blocks(factors: ExpertFactors, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Joins neighbouring experts' factors along the rank, with a mask that leaves each row its own.

    A kernel's tile is as wide as such a block anyway, and most GPUs launch a kernel for each group.
    """
    count, rank, _ = factors.down.shape
    size = max(size for size in range(1, max(_BLOCK_RANK // rank, 1) + 1) if count % size == 0)
    padding = (0, 0, 0, -size * rank % _ALIGNMENT)
    down, up = (pad(part.to(dtype).reshape(count // size, size * rank, -1), padding) for part in factors)
    owners = torch.arange(down.shape[1], device=ids.device) // rank
    return down.contiguous(), up.contiguous(), owners == ids[:, None] % size


class _Groups(NamedTuple):
    ids: Tensor  # [rows], sorted
    ends: Tensor  # [groups], the row at which each ends

    def joined(self, count: int) -> "_Groups":
        """Returns `count` larger groups."""
        size = len(self.ends) // count
        return _Groups(self.ids // size, self.ends[size - 1 :: size].contiguous())

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [rows, in] by [groups, in, out]."""
        return grouped_mm(rows, matrices, offs=self.ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Sums the outer products of [rows, m] and [rows, n] into [groups, m, n]."""
        return grouped_mm(left.T, right, offs=self.ends)


@dataclass(frozen=True)
class _Projection:
    groups: _Groups
    to_rows: Callable[[Tensor], Tensor]
    quant_state: Any
    dtype: torch.dtype
    is_transposed: bool

    def matrices(self, weight: Tensor) -> Tensor:
        """Returns W [experts, in, out]."""
        if self.quant_state:
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(weight.data, self.quant_state).to(self.dtype)
        return weight if self.is_transposed else weight.mT


class _GroupedLora(torch.autograd.Function):
    """Keeps the source and the low-rank states. The rows are larger, and quick to compute again."""

    @staticmethod
    def forward(
        ctx: Any,
        projection: _Projection,
        source: Tensor,
        weight: Tensor,
        down: Tensor | None,
        up: Tensor,
        mask: Tensor,
    ) -> Tensor:
        rows, low = projection.to_rows(source).to(projection.dtype), None
        output = projection.groups.product(rows, projection.matrices(weight))
        if down is not None:
            blocks = projection.groups.joined(len(down))
            low = blocks.product(rows, down.mT).mul_(mask)
            output += blocks.product(low, up)
        ctx.projection = projection
        ctx.save_for_backward(source, weight, down, up, mask, low)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        source, weight, down, up, mask, low = ctx.saved_tensors
        projection, gradient = ctx.projection, gradient.contiguous()
        source = source.detach().requires_grad_()
        with torch.enable_grad():
            rows = projection.to_rows(source).to(projection.dtype)
        to_rows = projection.groups.product(gradient, projection.matrices(weight).mT)
        to_weight = to_down = to_up = None
        if ctx.needs_input_grad[2]:
            to_weight = projection.groups.outer(rows, gradient)
            to_weight = to_weight if projection.is_transposed else to_weight.mT
        if down is not None:
            blocks = projection.groups.joined(len(down))
            to_low = blocks.product(gradient, up.mT).mul_(mask)
            to_down, to_up = blocks.outer(to_low, rows), blocks.outer(low, gradient)
            to_rows += blocks.product(to_low, down)
        return None, *torch.autograd.grad(rows, source, to_rows), to_weight, to_down, to_up, None
