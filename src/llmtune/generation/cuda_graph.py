"""Decodes with fixed shapes, so that a GPU replays each step as a CUDA graph and does not wait for Python."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from llmtune.data.batches import to_device
from llmtune.distributed.sharding import is_whole
from llmtune.generation.kv_cache import Input, KVCache, StepOutput
from llmtune.generation.layout import Row
from llmtune.models.wrapper import ModelWrapper

# Below these, a smaller step would save less time than its graph takes to capture.
_FEWEST_SEQUENCES, _FEWEST_SLOTS = 64, 1024


def may_replay(model: ModelWrapper) -> bool:
    """Tells whether a graph can work, for which the weights must not move."""
    return model.placement.device.type == "cuda" and model.placement.allows_fusing and is_whole(model.lm)


@dataclass
class _Capture:
    inputs: Tensor
    output: StepOutput
    graph: torch.cuda.CUDAGraph | None = None


class ReplayedCache(KVCache):
    """Every step reads full rows, padded where need be. A large cache has a shape for each power of two."""

    def __init__(
        self, model: ModelWrapper, rows: Sequence[Row], height: int, micro_batch_tokens: int
    ) -> None:
        super().__init__(model, rows, height, micro_batch_tokens)
        self.captures: dict[tuple[int, int], _Capture] = {}

    def _step(self, inputs: list[Input], height: int, width: int) -> StepOutput:
        height = min(_power_of_two(max(height, _FEWEST_SEQUENCES // self._per_row)), self._height)
        width = min(_power_of_two(max(width, _FEWEST_SLOTS)), self._width)
        self.store.clear_up_to(width)
        # Padding writes to the spare slot and sees it, because a query without keys would give NaN.
        padded = [
            Input(0, 0, row, sequence, width - 1)
            for row in range(height)
            for sequence in range(self._per_row)
        ]
        indices = [token.row * self._per_row + token.sequence for token in inputs]
        for index, token in zip(indices, inputs, strict=True):
            padded[index] = token
        output = self._replay(to_device(torch.tensor(padded), self._device), height, width)
        unpadded = to_device(torch.tensor(indices), self._device)
        return StepOutput(*(tensor[unpadded] for tensor in output))

    def _replay(self, inputs: Tensor, height: int, width: int) -> StepOutput:
        capture = self.captures.get((height, width))
        if capture is None or not inputs.is_cuda:  # a shape's first step compiles and allocates
            with _never_waiting(self._device):
                capture = self.captures[height, width] = _Capture(inputs, self.decode(inputs, height, width))
            return capture.output
        capture.inputs.copy_(inputs)
        if capture.graph is None:
            capture.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(capture.graph, capture_error_mode="thread_local"):
                capture.output = self.decode(capture.inputs, height, width)
        capture.graph.replay()
        return capture.output


def _power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


@contextmanager
def _never_waiting(device: torch.device) -> Iterator[None]:
    """Raises where the host would wait for the GPU. Such code would break a graph's capture beyond repair."""
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
