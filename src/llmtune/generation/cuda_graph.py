"""Decodes with fixed shapes, so that a GPU replays each step as a CUDA graph and does not wait for Python."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import pad

from llmtune.data.batches import AttentionPlan, MicroBatch, to_device
from llmtune.generation.kv_cache import KVCache
from llmtune.kernels.attention import FLASH_ATTN, TORCH_FLASH
from llmtune.models.scorer import Scorer


def may_replay(scorer: Scorer) -> bool:
    """Tells whether a graph can work: flash kernels must read the lengths, and the weights must not move."""
    used = scorer.paths.kernels_used.keys()
    return scorer.placement.allows_fusing and bool(used) and used <= {FLASH_ATTN.name, TORCH_FLASH.name}


class ReplayedCache(KVCache):
    """A finished sequence keeps its place in the batch, and what is computed for it is not read."""

    def __init__(self, scorer: Scorer, prompts: Sequence[list[int]], new_tokens: int, budget: int) -> None:
        super().__init__(scorer, prompts, new_tokens, budget)
        device, lengths = scorer.placement.device, torch.tensor(self._lengths)
        each, steps = torch.arange(len(prompts)), torch.arange(new_tokens)
        slots = self._store.used + each
        self._places[each[:, None], lengths[:, None] + steps] = slots[:, None] + steps * len(prompts)
        self._lengths = [length + new_tokens for length in self._lengths]  # the most that they reach

        self._places, self._positions = to_device(self._places, device), to_device(lengths, device)
        self._store.slots, self._open = to_device(slots, device), to_device(each, device)
        self._tokens, self._advance = torch.zeros_like(self._open), torch.ones_like(self._open)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: tuple[Tensor, Tensor] | None = None

    def keep(self, numbers: list[int]) -> None:
        self._open = self._open[to_device(torch.tensor(numbers), self._open.device)]
        self._advance.zero_().index_fill_(0, self._open, 1)

    def add(self, tokens: Tensor) -> None:
        self._tokens.index_copy_(0, self._open, to_device(tokens, self._tokens.device))
        if self._results is None or not self._tokens.is_cuda:  # the first step compiles and allocates
            self._results = self._step()
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                    self._results = self._step()
            self._graph.replay()
        self.hidden, self.logits = (each[self._open] for each in self._results)

    def _step(self) -> tuple[Tensor, Tensor]:
        """Lays out the plan on the device. Its keys have their final number, and the spare ones come last."""
        count, device, lengths = len(self._tokens), self._tokens.device, self._positions + 1
        bounds, keys = pad(lengths.cumsum(0), (1, 0)), torch.arange(sum(self._lengths), device=device)
        owners = (torch.searchsorted(bounds, keys, right=True) - 1).clamp(max=count - 1)
        index = self._places[owners, torch.minimum(keys - bounds[owners], self._positions[owners])]
        each = torch.arange(count + 1, device=device)
        plan = AttentionPlan([1] * count, self._lengths, each.int(), bounds.int(), index)
        results = self._read(
            MicroBatch(self._tokens[None], each[:0], each[:0], each[:-1], self._positions[None], plan)
        )
        assert self._store.slots is not None
        self._store.slots += count
        self._positions += self._advance
        return results


@contextmanager
def never_waiting(device: torch.device) -> Iterator[None]:
    """Raises where the host would wait for the GPU. Such code would break a graph's capture beyond repair."""
    if device.type != "cuda":
        yield
        return
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
