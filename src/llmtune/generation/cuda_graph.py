"""Decodes with fixed shapes, so that a GPU replays each step as a CUDA graph and does not wait for Python."""

import functools
import logging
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

logger = logging.getLogger(__name__)

# Below these, a smaller step would save less time than its graph takes to capture.
_FEWEST_SEQUENCES, _FEWEST_SLOTS = 64, 1024


def may_replay(model: ModelWrapper) -> bool:
    """Tells whether a graph can work, for which the weights must not move."""
    return model.placement.device.type == "cuda" and model.placement.allows_fusing and is_whole(model.lm)


@dataclass
class _Capture:
    inputs: Tensor
    output: StepOutput
    can_replay: bool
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
        if capture is None:  # a shape's first step compiles and allocates
            with _noting_waits(self._device) as waits:
                output = self.decode(inputs, height, width)
            if waits:
                _warn_of_waits()
            self.captures[height, width] = _Capture(inputs, output, can_replay=inputs.is_cuda and not waits)
            return output
        if not capture.can_replay:
            return self.decode(inputs, height, width)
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
def _noting_waits(device: torch.device) -> Iterator[list[str]]:
    """Lists the host's waits for the GPU, any of which would break a graph's capture beyond repair.

    They may depend on the step's shape, as they do in a mixture of experts before Hopper.
    """
    waits: list[str] = []
    if device.type != "cuda":
        yield waits
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    waits += [text for warning in caught or () if "called a synchronizing" in (text := str(warning.message))]


@functools.cache
def _warn_of_waits() -> None:
    logger.warning("This model generates without a CUDA graph, which is slower: its step waits for the GPU.")
