"""Decodes with fixed shapes, so that a GPU replays each step as a CUDA graph and does not wait for Python."""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmtune.generation.kv_cache import KVCache, StepOutput
from llmtune.generation.scheduler import CacheEntry, Scheduler
from llmtune.models.wrapper import ModelWrapper

logger = logging.getLogger(__name__)

# Below these, a smaller step would save less time than its graph takes to capture.
_FEWEST_SLOTS, _FEWEST_SLOTS_IN_ALL = 1024, 64 * 1024


@dataclass
class _Capture:
    inputs: Tensor
    output: StepOutput
    can_replay: bool
    graph: torch.cuda.CUDAGraph | None = None


class ReplayedCache(KVCache):
    """Pads a step's completions and their pages to powers of two, and keeps a graph for each such shape."""

    def __init__(self, model: ModelWrapper, scheduler: Scheduler, micro_batch_tokens: int) -> None:
        super().__init__(model, scheduler, micro_batch_tokens)
        self.captures: dict[tuple[int, ...], _Capture] = {}
        self._memory: Any = None  # which the graphs share, as only one runs at a time

    def _step(self, running: list[CacheEntry]) -> StepOutput:
        scheduler, pages = self.scheduler, max(len(entry.pages) for entry in running)
        width = min(_power_of_two(max(pages, _FEWEST_SLOTS // scheduler.page_size)), scheduler.most_pages)
        fewest = _FEWEST_SLOTS_IN_ALL // max(width * scheduler.page_size, _FEWEST_SLOTS)
        height = min(_power_of_two(max(len(running), fewest)), scheduler.batch_size)
        output = self._replay(self._inputs(running, height, width))
        return StepOutput(*(tensor[: len(running)] for tensor in output))

    def _replay(self, inputs: Tensor) -> StepOutput:
        capture = self.captures.get(inputs.shape)
        if capture is None:  # a shape's first step compiles and allocates
            with _noting_waits(self._device) as waits:
                output = self.decode(inputs)
            if waits:
                _warn_of_waits()
            self.captures[inputs.shape] = _Capture(inputs, output, can_replay=inputs.is_cuda and not waits)
            return output
        if not capture.can_replay:
            return self.decode(inputs)
        capture.inputs.copy_(inputs)
        if capture.graph is None:
            capture.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(capture.graph, self._memory, capture_error_mode="thread_local"):
                capture.output = self.decode(capture.inputs)
            self._memory = capture.graph.pool()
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
