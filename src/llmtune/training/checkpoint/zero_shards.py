"""Divides ZeRO's saved state among other processes.

ZeRO keeps a rank's fp32 weights and moments in flat tensors. Rank after rank, their fragments add up to each
weight. So a rank maps the saved files into memory, and copies only the ranges that are now its own.
DeepSpeed's universal checkpoints would first have one machine merge and write the whole state again.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SAME_ON_EVERY_RANK = ("loss_scaler", "dynamic_loss_scale", "overflow")


class Fragment(NamedTuple):
    """Locates a rank's part of a weight in one of that rank's flat tensors."""

    name: str
    flat: int
    offset: int
    length: int


class Shard:
    """Reads one rank's `state_dict`. Under ZeRO-3, `shapes` has the weights of each flat tensor."""

    def __init__(
        self, state: dict[str, Any], shapes: Sequence[Mapping[str, torch.Size]], rank: int, count: int
    ) -> None:
        self.state, is_zero3 = state, "fp32_flat_groups" in state
        self.weights: list[Tensor] = state[
            "fp32_flat_groups" if is_zero3 else "single_partition_of_fp32_groups"
        ]
        self.optimizer_key = "optimizer_state_dict" if is_zero3 else "base_optimizer_state"
        self.fragments = list(_even_fragments(shapes, rank, count) if is_zero3 else _mapped_fragments(state))

    @property
    def moments(self) -> dict[int, dict[str, Any]]:
        """Returns the optimizer's state for each flat tensor. Before the first update there is none."""
        return self.state[self.optimizer_key]["state"]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.state[self.optimizer_key]["param_groups"]

    def fits(self, other: "Shard") -> bool:
        return (self.optimizer_key, self.fragments) == (other.optimizer_key, other.fragments)


def is_elementwise(shard: Shard) -> bool:
    """Tells whether the state has only scalars, and plain tensors with a number for each of the weights'."""
    return all(
        type(value) is Tensor and value.is_floating_point() and len(value) >= len(shard.weights[flat])
        for flat, moments in shard.moments.items()
        for value in moments.values()
        if isinstance(value, dict) or _is_moment(value)
    )


@torch.no_grad()
def reshard(
    saved: Sequence[Shard], live: Shard, flats: Sequence[Tensor], earlier_ranks: Sequence[Sequence[Fragment]]
) -> dict[str, Any]:
    """Fills the live `flats` with the saved weights, and returns the state that goes with them."""
    template = next(iter(saved[0].moments.values()), {})
    moments = {
        index: {
            key: torch.zeros(len(flat), dtype=value.dtype) if _is_moment(value) else copy.deepcopy(value)
            for key, value in template.items()
        }
        for index, flat in enumerate(flats if template else [])
    }
    for shard, source, target in _overlaps(saved, live.fragments, earlier_ranks):
        _part(flats[target.flat], target).copy_(_part(shard.weights[source.flat], source))
        for key in (key for key, value in template.items() if _is_moment(value)):
            _part(moments[target.flat][key], target).copy_(_part(shard.moments[source.flat][key], source))
    groups = [
        copy.deepcopy(group) | {"params": live_group["params"]}
        for group, live_group in zip(saved[0].param_groups, live.param_groups, strict=True)
    ]
    common = {key: saved[0].state[key] for key in _SAME_ON_EVERY_RANK if key in saved[0].state}
    return live.state | common | {live.optimizer_key: {"state": moments, "param_groups": groups}}


def _overlaps(
    saved: Sequence[Shard], fragments: Sequence[Fragment], earlier_ranks: Sequence[Sequence[Fragment]]
) -> Iterator[tuple[Shard, Fragment, Fragment]]:
    """Yields the parts of saved fragments that make up `fragments`, each with where it goes."""
    sources, starts = defaultdict(list), Counter[str]()
    for shard in saved:
        for fragment in shard.fragments:
            sources[fragment.name].append((shard, fragment))
    for fragment in (fragment for of_rank in earlier_ranks for fragment in of_rank):
        starts[fragment.name] += fragment.length

    for target in fragments:
        # Positions count from the start of the target.
        position, copied = -starts[target.name], 0
        for shard, source in sources[target.name]:
            start, end = max(position, 0), min(position + source.length, target.length)
            if start < end:
                yield (
                    shard,
                    source._replace(offset=source.offset + start - position, length=end - start),
                    target._replace(offset=target.offset + start, length=end - start),
                )
                copied += end - start
            position += source.length
        assert copied == target.length, f"The checkpoint lacks a part of {target.name}."


def _even_fragments(shapes: Sequence[Mapping[str, torch.Size]], rank: int, count: int) -> Iterator[Fragment]:
    """ZeRO-3 pads each weight, and divides it evenly."""
    for flat, weights in enumerate(shapes):
        offset = 0
        for name, shape in weights.items():
            size = math.ceil(math.prod(shape) / count)
            if (length := min(size, math.prod(shape) - rank * size)) > 0:
                yield Fragment(name, flat, offset, length)
            offset += size


def _mapped_fragments(state: Mapping[str, Any]) -> Iterator[Fragment]:
    """ZeRO-1 and ZeRO-2 join a group's weights before they divide them, and record where each one lies."""
    for flat, addresses in enumerate(state["param_slice_mappings"]):
        for name, address in addresses.items():
            yield Fragment(name, flat, address.start, address.numel)


def _part(flat: Tensor, fragment: Fragment) -> Tensor:
    return flat.narrow(0, fragment.offset, fragment.length)


def _is_moment(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
