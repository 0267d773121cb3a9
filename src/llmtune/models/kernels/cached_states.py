"""Computes recurrent layers while generating. Each sequence of the KV cache's rows has states of its own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llmtune.data.batches import AttentionPlan
from llmtune.models.kernels.recurrent import Convolution, Scan
from llmtune.models.kernels.segments import Segments


class States:
    """Holds the states [rows, sequences, ...] of each convolution and each scan in a pass."""

    def __init__(self, rows: int, sequences: int) -> None:
        self.shape, self.buffers = (rows, sequences), list[Tensor]()

    def move(self, source: int, target: int) -> None:
        for buffer in self.buffers:
            buffer[target] = buffer[source]


class StatePrefill(Segments):
    """Reads prompts as any packed micro-batch, and copies each one's last states to all its completions."""

    def __init__(self, plan: AttentionPlan, states: States, segments: list[int], indices: Tensor) -> None:
        """`segments` has each completion's last one, and `indices` [2, completions] its row and sequence."""
        super().__init__(plan)
        self.states, self.segments, self.indices, self.calls = states, segments, indices, 0

    def keep(self, state_after: Callable[[int], Tensor]) -> None:
        states, buffers = torch.stack(list(map(state_after, self.segments))), self.states.buffers
        if self.calls == len(buffers):
            buffers.append(states.new_zeros(*self.states.shape, *states.shape[1:]))
        rows, sequences = self.indices.to(states.device)
        buffers[self.calls][rows, sequences] = states
        self.calls += 1


class StateStep:
    """Advances the states of the first rows in place, which costs less than to pick out those in use.

    A sequence without a new token reads another's. Its states are replaced before they matter again.
    """

    def __init__(self, states: States, tokens: Tensor, owners: Tensor) -> None:
        self.states, self.calls = states, 0
        self.tokens = tokens  # [rows * sequences], the index of each sequence's new token
        self.owners = owners  # [tokens], the inverse

    def convolve(self, convolution: Convolution, inputs: Tensor, reach: int) -> Tensor:
        history = self._next_states()
        window = torch.cat([history, inputs[self.tokens.to(inputs.device), None]], dim=1)
        history.copy_(window[:, 1:])
        return convolution(window)[self.owners.to(inputs.device), 0]

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        tokens, owners = (index.to(inputs[0].device) for index in (self.tokens, self.owners))
        return scan.step([states[tokens] for states in inputs], self._next_states())[owners]

    def _next_states(self) -> Tensor:
        self.calls += 1
        return self.states.buffers[self.calls - 1].flatten(0, 1)[: len(self.tokens)]
