"""Runs attention with a soft-cap or sinks through FlexAttention, which never holds all the logits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from llmtune.data.batches import AttentionPlan

_BLOCK = 128
# A program is compiled for each head size, type and gradient mode, and torch's default allows eight.
_PROGRAMS = 64


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: AttentionPlan,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Takes states of shape [tokens, heads, dim], as the other kernels do."""
    tokens = len(query)
    if ("blocks", window) not in plan.masks:
        plan.masks["blocks", window] = block_mask(plan, tokens, len(key), window)
    states = (
        pad(tensor, (0, 0, 0, 0, 0, _whole_blocks(len(tensor)) - len(tensor))).transpose(0, 1)[None]
        for tensor in (query, key, value)
    )
    # As tensors, these numbers do not become part of the program. FlexAttention divides by the root itself.
    number = functools.partial(query.new_full, (), dtype=torch.float32)
    gain, cap = number(scale * query.shape[-1] ** 0.5), number(softcap) if softcap else None
    with torch.compiler.config.patch(recompile_limit=_PROGRAMS):  # type: ignore[attr-defined]
        output, log_sum = _compiled()(*states, plan.masks["blocks", window], gain, cap, sinks is not None)
    if sinks is not None:  # a sink only takes its share of the weight away from the keys
        output = (output * (log_sum - sinks.float()[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output[0, :, :tokens].transpose(0, 1)


def block_mask(plan: AttentionPlan, queries: int, keys: int, window: int | None) -> BlockMask:
    """Each query sees one range of keys, so the blocks to visit follow without a dense mask."""
    device = plan.query_bounds.device
    rows = torch.arange(_whole_blocks(queries), device=device, dtype=torch.int32).clamp(max=queries - 1)
    segment = torch.searchsorted(plan.query_bounds, rows, right=True) - 1
    last = plan.key_bounds[segment + 1] - (plan.query_bounds[segment + 1] - rows)
    first = torch.maximum(plan.key_bounds[segment], last - (window or keys) + 1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    lowest, highest = first[::_BLOCK] // _BLOCK, last[_BLOCK - 1 :: _BLOCK] // _BLOCK
    blocks = torch.arange(_whole_blocks(keys) // _BLOCK, device=device, dtype=torch.int32)
    counts, indices = highest - lowest + 1, (lowest[:, None] + blocks) % len(blocks)
    return BlockMask.from_kv_blocks(counts[None, None], indices[None, None], BLOCK_SIZE=_BLOCK, mask_mod=sees)


def _whole_blocks(tokens: int) -> int:
    """Rounds up to whole blocks, and to at least two, because a size of one would be compiled separately."""
    return max(-(-tokens // _BLOCK), 2) * _BLOCK


def _flex(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, gain: Tensor, cap: Tensor | None, lse: bool
) -> tuple[Tensor, Tensor | None]:
    def logit(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score * gain if cap is None else torch.tanh(score * gain / cap) * cap

    output, extra = flex_attention(
        query, key, value, logit, mask, enable_gqa=True, return_aux=AuxRequest(lse=lse)
    )
    return output, extra.lse


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_flex, dynamic=True, fullgraph=True)
