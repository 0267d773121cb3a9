"""Lays out the processes of one job, and lets them communicate. With one process, each call is trivial."""

import atexit
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from llmtune.core import compat
from llmtune.errors import Stopped, UsageError

Result = TypeVar("Result")

_SECONDS_LINGERED = 0.3


class Axis(NamedTuple):
    """Names the processes that divide one kind of work among them, and this one's rank there."""

    rank: int
    size: int
    group: "distributed.ProcessGroup | None"


ALONE = Axis(0, 1, None)


class Mesh:
    """The ranks along the `data` axis have different examples. Those along `sequence` split the same ones.

    `rank` and `size` count all processes. They are for files, signals, weights and gradients.
    """

    def __init__(self) -> None:
        self._data: Axis | None = None
        self.sequence = ALONE
        self._launch_id = ""

    @property
    def rank(self) -> int:
        return distributed.get_rank() if distributed.is_initialized() else 0

    @property
    def size(self) -> int:
        return distributed.get_world_size() if distributed.is_initialized() else 1

    @property
    def local_size(self) -> int:
        """torchrun and DeepSpeed's launcher name this differently."""
        return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)

    @property
    def data(self) -> Axis:
        return self._data or Axis(self.rank, self.size, distributed.group.WORLD)

    def with_sequence_axis(self, size: int, timeout: timedelta | None = None) -> AbstractContextManager[None]:
        """Groups neighbouring ranks, which have the fastest links. With a size of 1, each is on its own."""
        if size == 1:
            return self.with_axes(None, ALONE)
        check_sequence_size(size, self.size)

        def axis(groups: list[range]) -> Axis:
            group, _ = distributed.new_subgroups_by_enumeration(list(map(list, groups)), timeout)
            return Axis(group.rank(), group.size(), group)

        ranks = range(self.size)
        data = axis([ranks[start::size] for start in range(size)])
        return self.with_axes(data, axis([ranks[start : start + size] for start in ranks[::size]]))

    @contextmanager
    def with_axes(self, data: Axis | None, sequence: Axis) -> Iterator[None]:
        previous = self._data, self.sequence
        self._data, self.sequence = data, sequence
        try:
            yield
        finally:
            self._data, self.sequence = previous

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sums over the data axis, in place."""
        if self.data.size > 1:
            distributed.all_reduce(values, group=self.data.group)
        return values

    def all_reduce_max(self, number: int) -> int:
        if self.size == 1:
            return number
        device = "cpu" if "gloo" in distributed.get_backend() else torch.accelerator.current_accelerator()
        numbers = torch.tensor(number, device=device)
        distributed.all_reduce(numbers, distributed.ReduceOp.MAX)
        return int(numbers)

    def all_reduce_min(self, number: int) -> int:
        return -self.all_reduce_max(-number)

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Returns every rank's result on every rank. A `UsageError` or `Stopped` on one is raised on all."""
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(results, work())
        except (UsageError, Stopped) as error:
            distributed.all_gather_object(results, error)
        for result in results:
            if isinstance(result, UsageError | Stopped):
                raise result
        return results

    def gather_without_limit(self, work: Callable[[], Result]) -> list[Result]:
        """Does what `gather` does, for work that may take one rank longer than a collective would wait."""

        def work_and_wait() -> Result:
            try:
                result = work()
            except (UsageError, Stopped):
                self.barrier_without_limit()
                raise
            self.barrier_without_limit()
            return result

        return self.gather(work_and_wait)

    def begin_launch(self) -> None:
        """Agrees on new keys in the store, which outlives an attempt that torchrun restarts."""
        self._launch_id = self.gather(lambda: uuid.uuid4().hex)[0]

    def barrier_without_limit(self) -> None:
        """Counts arrivals in the rendezvous store, because a collective gives up after `--ddp_timeout`."""
        if self.size == 1:
            return
        store = compat.rendezvous_store()
        key = f"llmtune/arrivals/{self._launch_id}"
        everyone = math.ceil(store.add(key, 1) / self.size) * self.size
        while store.add(key, 0) < everyone:
            time.sleep(0.02)

    def linger_at_exit(self) -> None:
        """Gives gloo's threads time to free the last collective's tensors.

        They need the GIL for that, and one that asks for it while Python shuts down aborts a finished job.
        """
        if distributed.is_initialized() and "gloo" in distributed.get_backend():
            atexit.unregister(_linger)
            atexit.register(_linger)


def check_sequence_size(size: int, processes: int) -> None:
    if processes % size:
        raise UsageError(
            f"--sequence_parallel_size {size} needs a multiple of {size} processes, and this run has "
            f"{processes}. Set --num_processes."
        )


def _linger() -> None:
    time.sleep(_SECONDS_LINGERED)


mesh = Mesh()  # a process belongs to one job
