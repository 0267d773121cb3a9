"""Lets the processes of one job communicate. With one process, each function is trivial."""

import atexit
import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

from llmtune.core import compat
from llmtune.errors import Stopped, UsageError

Result = TypeVar("Result")

_SECONDS_LINGERED = 0.3


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def index() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def local_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def linger_at_exit() -> None:
    """Gives gloo's threads time to free the last collective's tensors.

    They need the GIL for that, and one that asks for it while Python shuts down aborts a finished job.
    """
    if distributed.is_initialized() and "gloo" in distributed.get_backend():
        atexit.unregister(_linger)
        atexit.register(_linger)


def _linger() -> None:
    time.sleep(_SECONDS_LINGERED)


def highest(number: int) -> int:
    if count() == 1:
        return number
    device = "cpu" if "gloo" in distributed.get_backend() else torch.accelerator.current_accelerator()
    numbers = torch.tensor(number, device=device)
    distributed.all_reduce(numbers, distributed.ReduceOp.MAX)
    return int(numbers)


def lowest(number: int) -> int:
    return -highest(-number)


def gather(work: Callable[[], Result]) -> list[Result]:
    """Returns every rank's result on every rank. A `UsageError` or `Stopped` on one is raised on all."""
    if count() == 1:
        return [work()]
    results: list[Any] = [None] * count()
    try:
        distributed.all_gather_object(results, work())
    except (UsageError, Stopped) as error:
        distributed.all_gather_object(results, error)
    for result in results:
        if isinstance(result, UsageError | Stopped):
            raise result
    return results


def gather_without_limit(work: Callable[[], Result]) -> list[Result]:
    """Does what `gather` does, for work that may take one rank longer than a collective would wait."""

    def work_and_wait() -> Result:
        try:
            result = work()
        except (UsageError, Stopped):
            wait_without_limit()
            raise
        wait_without_limit()
        return result

    return gather(work_and_wait)


def wait() -> None:
    highest(0)


def wait_without_limit() -> None:
    """Counts arrivals in the rendezvous store, because a collective gives up after `--ddp_timeout`."""
    if count() == 1:
        return
    store = compat.rendezvous_store()
    key = f"llmtune/arrivals/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    everyone = math.ceil(store.add(key, 1) / count()) * count()
    while store.add(key, 0) < everyone:
        time.sleep(0.02)
