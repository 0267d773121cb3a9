"""Computes recurrent layers while generating. Each completion in the KV cache has states of its own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llmtune.data.batches import AttentionPlan
from llmtune.models.kernels.recurrent import Convolution, Scan
from llmtune.models.kernels.segments import Segments


class States:
    """Holds the states [completions, ...] of each convolution and each scan in a pass."""

    def __init__(self, completions: int) -> None:
        self.completions, self.buffers = completions, list[Tensor]()

    def move(self, source: int, target: int) -> None:
        for buffer in self.buffers:
            buffer[target] = buffer[source]


class StatePrefill(Segments):
    """Reads prompts as any packed micro-batch, and copies each one's last states to all its completions."""

    def __init__(self, plan: AttentionPlan, states: States, segments: list[int], indices: Tensor) -> None:
        """`segments` has each completion's last one, and `indices` its index among the states."""
        super().__init__(plan)
        self.states, self.segments, self.indices, self.calls = states, segments, indices, 0

    def keep(self, state_after: Callable[[int], Tensor]) -> None:
        states, buffers = torch.stack(list(map(state_after, self.segments))), self.states.buffers
        if self.calls == len(buffers):
            buffers.append(states.new_zeros(self.states.completions, *states.shape[1:]))
        buffers[self.calls][self.indices.to(states.device)] = states
        self.calls += 1


class StateStep:
    """Advances the first completions' states in place. Padding advances states that no completion has."""

    def __init__(self, states: States) -> None:
        self.states, self.calls = states, 0

    def convolve(self, convolution: Convolution, inputs: Tensor, reach: int) -> Tensor:
        history = self._next_states(len(inputs))
        window = torch.cat([history, inputs[:, None]], dim=1)
        history.copy_(window[:, 1:])
        return convolution(window)[:, 0]

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        return scan.step([states.contiguous() for states in inputs], self._next_states(len(inputs[0])))

    def _next_states(self, count: int) -> Tensor:
        self.calls += 1
        return self.states.buffers[self.calls - 1][:count]
