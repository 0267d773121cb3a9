"""Computes attention over a micro-batch that is split among ranks, by exchanging tokens for heads.

With N ranks, T tokens and H heads, a rank's states go from [T / N, H, dim] to [T, H / N, dim], where any
kernel can attend, and the output goes back. See Jacobs et al. (2023), https://arxiv.org/abs/2309.14509.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from llmtune.distributed.sequence import Split, exchange
from llmtune.models.kernels.attention import Variant

Attend = Callable[[Tensor, Tensor, Tensor, Variant], Tensor]


def attend_split(
    attend: Attend, split: Split, query: Tensor, key: Tensor, value: Tensor, variant: Variant
) -> Tensor:
    """Takes and returns this rank's tokens. Heads that do not divide among the ranks are padded."""
    axis, (rows, heads, _) = split.axis, query.shape
    local_heads, group_size = math.ceil(heads / axis.size), heads // key.shape[1]
    # A key head is repeated just until each copy serves the query heads of one rank alone.
    local_group_size = math.gcd(local_heads, group_size)
    if (copies := group_size // local_group_size) > 1:
        key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)

    def by_heads(states: Tensor, count: int) -> Tensor:
        if missing := count * axis.size - states.shape[1]:
            states = pad(states, (0, 0, 0, missing))
        return exchange(states.unflatten(1, (axis.size, count)), axis).flatten(0, 1)[: split.tokens]

    if variant.sinks is not None:
        sinks = pad(variant.sinks, (0, local_heads * axis.size - heads))
        variant = replace(variant, sinks=sinks.view(axis.size, local_heads)[axis.rank])
    key_heads = local_heads // local_group_size
    output = attend(
        by_heads(query, local_heads), by_heads(key, key_heads), by_heads(value, key_heads), variant
    )

    output = pad(output, (0, 0, 0, 0, 0, rows * axis.size - split.tokens))
    return exchange(output.unflatten(0, (rows, axis.size)), axis).flatten(1, 2)[:, :heads]
