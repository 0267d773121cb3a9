"""Defines what the RL stages train on, and stores it as tensors."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from llmtune.data.batches import to_device
from llmtune.data.examples import Example, TokenSequence


def _nothing() -> Tensor:
    return torch.zeros(0)


@dataclass(frozen=True, eq=False)
class Trajectory(Example):
    """A trajectory is one sequence, whose loss mask marks the tokens that the policy sampled.

    Each tensor is in fp32 with an entry for each of those tokens, or is empty if the stage does not use it.
    """

    advantages: Tensor
    old_logprobs: Tensor  # of the policy as it was when it sampled
    ref_logprobs: Tensor = field(default_factory=_nothing)
    old_values: Tensor = field(default_factory=_nothing)
    returns: Tensor = field(default_factory=_nothing)
    weights: Tensor = field(default_factory=_nothing)  # of each token's loss
    server_logprobs: Tensor = field(default_factory=_nothing)  # with which a server drew the tokens


@dataclass(frozen=True, eq=False)
class Group(Example):
    """A group holds the trajectories of one prompt. It stays on one rank, which reads that prompt once."""

    trajectories: Sequence[Trajectory]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory]) -> "Group":
        sequences = [trajectory.sequences[0] for trajectory in trajectories]
        return cls(trajectories[0].index, sequences, trajectories)

    def parts(self) -> Sequence[Example]:
        return self.trajectories


_PER_TOKEN = [column.name for column in fields(Trajectory)[len(fields(Example)) :]]


def joined(trajectories: Sequence[Trajectory], device: torch.device) -> Trajectory:
    """Lays the trajectories' tensors end to end on the device, in the order of a micro-batch's output."""
    tensors = {
        name: to_device(torch.cat([getattr(trajectory, name) for trajectory in trajectories]), device)
        for name in _PER_TOKEN
    }
    sequences = [trajectory.sequences[0] for trajectory in trajectories]
    return Trajectory(trajectories[0].index, sequences, **tensors)  # type: ignore[arg-type]


@dataclass
class RolloutBuffer:
    """Holds the rollout in use. A checkpoint stores it, so that one can fall on any step."""

    groups: list[Group] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # logged with each step that trains on it

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": self.metrics, **_to_tensors(self.groups)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.groups, self.metrics = _from_tensors(state), state["metrics"]


def _to_tensors(groups: Sequence[Group]) -> dict[str, Tensor]:
    if not groups:
        return {}
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    rollout = joined(trajectories, torch.device("cpu"))
    ids = [token for sequence in rollout.sequences for token in sequence.ids]
    return {name: getattr(rollout, name) for name in _PER_TOKEN} | {
        "indices": torch.tensor([group.index for group in groups]),
        "group_sizes": torch.tensor([len(group.trajectories) for group in groups]),
        "lengths": torch.tensor([len(sequence.ids) for sequence in rollout.sequences]),
        "ids": torch.tensor(ids, dtype=torch.int64 if rollout.has_images else torch.int32),
        "loss_mask": torch.tensor([flag for sequence in rollout.sequences for flag in sequence.loss_mask]),
    }


def _from_tensors(saved: Mapping[str, Tensor]) -> list[Group]:
    if "ids" not in saved:
        return []
    lengths, sizes = saved["lengths"].tolist(), saved["group_sizes"].tolist()
    ids, masks = saved["ids"].split(lengths), saved["loss_mask"].split(lengths)
    targets, indices = (
        [int(mask.sum()) for mask in masks],
        saved["indices"].repeat_interleave(saved["group_sizes"]),
    )
    columns = {name: saved[name].split(targets) for name in _PER_TOKEN if len(saved.get(name, ()))}
    trajectories = (
        Trajectory(
            index,
            [TokenSequence(ids[row].tolist(), masks[row].tolist())],
            **{name: columns[name][row] if name in columns else _nothing() for name in _PER_TOKEN},  # type: ignore[arg-type]
        )
        for row, index in enumerate(indices.tolist())
    )
    return [Group.of(list(itertools.islice(trajectories, size))) for size in sizes]
