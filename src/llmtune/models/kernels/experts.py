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
_MOST_BYTES_GATHERED = 100_000_000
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
    if _are_few(ids, weight, experts.num_experts):
        output = _row_by_row(experts, weight, factors.get(name), ids, to_rows(source).to(dtype))
    else:
        bounds = torch.arange(1, experts.num_experts + 1, device=ids.device, dtype=ids.dtype)
        ends = torch.searchsorted(ids, bounds, out_int32=True)
        blocks = _in_blocks(factors[name], ids, dtype) if name in factors else (None, None, None)
        projection = _Projection(ends, to_rows, state, dtype, is_transposed(experts))
        output = _GroupedLora.apply(projection, source, weight, *blocks)
    if getattr(experts, "has_bias", False):
        output = output.add_(getattr(experts, f"{name}_bias")[ids])
    return output


def _are_few(ids: Tensor, weight: Tensor, experts: int) -> bool:
    """Tells whether a decoding step is quicker with just its rows' matrices, as it is for a single chat.

    That spares dequantizing the others. Before Hopper, it also spares a loop on the host, and allows a graph.
    """
    if torch.is_grad_enabled() or 4 * len(ids) > experts:
        return False
    is_small = len(ids) * weight.nbytes <= experts * _MOST_BYTES_GATHERED
    return hasattr(weight, "quant_state") or (weight.is_cuda and is_small)


def _row_by_row(
    experts: Any, weight: Tensor, factors: ExpertFactors | None, ids: Tensor, rows: Tensor
) -> Tensor:
    matrices = _dequantized(weight, ids).to(rows.dtype) if hasattr(weight, "quant_state") else weight[ids]
    output = rows[:, None] @ (matrices if is_transposed(experts) else matrices.mT)
    if factors:
        down, up = (part[ids].to(rows.dtype) for part in factors)
        output += rows[:, None] @ down.mT @ up
    return output[:, 0]


def _dequantized(weight: Any, ids: Tensor) -> Tensor:
    """Dequantizes the matrices of these experts."""
    from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

    state = weight.quant_state
    count, *shape = state.shape
    if state.shape[1:].numel() % state.blocksize:  # experts share their scales
        return dequantize_4bit(weight.data, state)[ids]
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    data, scales = (tensor.view(count, -1)[ids].flatten() for tensor in (weight.data, scales))
    settings = {"blocksize": state.blocksize, "quant_type": state.quant_type, "dtype": state.dtype}
    return dequantize_4bit(data[:, None], QuantState(scales, torch.Size([len(ids), *shape]), **settings))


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


@dataclass(frozen=True)
class _Projection:
    ends: Tensor  # [experts], the row at which each ends
    to_rows: Callable[[Tensor], Tensor]
    quant_state: Any
    dtype: torch.dtype
    is_transposed: bool

    def block_ends(self, blocks: int) -> Tensor:
        return self.ends.view(blocks, -1)[:, -1].contiguous()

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
        output = grouped_mm(rows, projection.matrices(weight), offs=projection.ends)
        if down is not None:
            by_block = partial(grouped_mm, offs=projection.block_ends(len(down)))
            low = by_block(rows, down.mT).mul_(mask)
            output += by_block(low, up)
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
        to_rows = grouped_mm(gradient, projection.matrices(weight).mT, offs=projection.ends)
        to_weight = to_down = to_up = None
        if ctx.needs_input_grad[2]:
            to_weight = grouped_mm(rows.T, gradient, offs=projection.ends)
            to_weight = to_weight if projection.is_transposed else to_weight.mT
        if down is not None:
            by_block = partial(grouped_mm, offs=projection.block_ends(len(down)))
            to_low = by_block(gradient, up.mT).mul_(mask)
            to_down, to_up = by_block(to_low.T, rows), by_block(low.T, gradient)
            to_rows += by_block(to_low, down)
        return None, *torch.autograd.grad(rows, source, to_rows), to_weight, to_down, to_up, None
