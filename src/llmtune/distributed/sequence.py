"""Splits a packed micro-batch among the ranks of the sequence axis, and joins what they compute from it.

Of N ranks, rank r has the tokens r, r + N, r + 2N and so on. Each then has an even share of the targets too,
wherever those lie. Every shape follows from Python numbers, and is the same on all ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from llmtune.distributed.mesh import Axis


class _AllToAll(torch.autograd.Function):
    """Sends `parts[i]` to rank i, and returns what each rank has sent. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, axis: Axis) -> Tensor:
        ctx.axis, received = axis, parts.new_empty(parts.shape)
        distributed.all_to_all_single(received, parts.contiguous(), group=axis.group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.axis), None


def exchange(parts: Tensor, axis: Axis) -> Tensor:
    """Takes [rows, ranks, ...]. Column i goes to rank i, and is replaced by what comes from that rank."""
    return _AllToAll.apply(parts.transpose(0, 1), axis).transpose(0, 1)


def all_gather(rows: Tensor, axis: Axis) -> Tensor:
    """Returns every rank's [rows, ...] as [rows, ranks, ...]. The gradient is summed over the ranks."""
    return exchange(rows[:, None].expand(-1, axis.size, *rows.shape[1:]), axis)


class Selection:
    """Divides a list of tokens, such as those that predict the targets, among the ranks that have them.

    A rank with fewer than another is padded, so that all run the same modules. Padding gets no gradient.
    """

    def __init__(self, token_indices: Sequence[int], axis: Axis) -> None:
        rows_by_rank: list[list[int]] = [[] for _ in range(axis.size)]
        order = []
        for row, index in enumerate(token_indices):
            rows = rows_by_rank[rank := index % axis.size]
            order.append(len(rows) * axis.size + rank)
            rows.append(row)
        rows = rows_by_rank[axis.rank]
        rows += [0] * (max(map(len, rows_by_rank)) - len(rows))

        self._axis = axis
        self._rows, self._order = torch.tensor(rows, dtype=torch.long), torch.tensor(order, dtype=torch.long)
        # These index the rank's own tokens.
        self.indices = torch.tensor([token_indices[row] // axis.size for row in rows], dtype=torch.long)

    def shard(self, values: Tensor) -> Tensor:
        """Takes a row for each selected token, and returns this rank's."""
        return values.index_select(0, self._rows.to(values.device, non_blocking=True))

    def gather(self, shard: Tensor) -> Tensor:
        """Undoes `shard`, on every rank. An empty tensor, for what was not computed, stays empty."""
        if not len(shard):
            return shard
        rows = all_gather(shard, self._axis).flatten(0, 1)
        return rows.index_select(0, self._order.to(shard.device, non_blocking=True))


class Split:
    """Describes how a micro-batch of `tokens` is split. `positions` and `ends` index those tokens."""

    def __init__(self, tokens: int, positions: Sequence[int], ends: Sequence[int], axis: Axis) -> None:
        self.tokens, self.axis = tokens, axis
        self.targets, self.ends = Selection(positions, axis), Selection(ends, axis)

    def shard(self, values: list[int]) -> Tensor:
        """Takes a value for each token, and returns this rank's as [1, rows]. The last is always padding."""
        rows = -(-self.tokens // self.axis.size) + 1
        local = values[self.axis.rank :: self.axis.size]
        return torch.tensor([local + [0] * (rows - len(local))])
