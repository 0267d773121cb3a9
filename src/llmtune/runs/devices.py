"""Finds the GPUs without torch, and hands devices to jobs in the order in which they came.

The queue is a folder of OS locks, so it needs no server, and a job that dies gives up its place.
"""

import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from llmtune.runs.store.lock import is_locked

CPU = "cpu"
_TAKEN_SHARE = 0.2  # of a GPU's memory. A desktop uses less, and a run or a server more.
_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]


class Gpu(NamedTuple):
    name: str  # its index
    used: int  # bytes
    total: int


def gpus() -> list[Gpu]:
    """Lists the GPUs that CUDA_VISIBLE_DEVICES allows, the emptiest first."""
    try:
        lines = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    allowed, visible = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    for line in lines.splitlines():
        index, uuid, *sizes = line.split(", ")
        if allowed is None or {index, uuid} & set(allowed.replace(" ", "").split(",")):
            # A GPU that shares the host's memory reports none.
            visible.append(Gpu(index, *(int(size) << 20 if size.isdigit() else 0 for size in sizes)))
    return sorted(visible, key=lambda gpu: gpu.used)


def free_gpus() -> list[str]:
    idle = (gpu.name for gpu in gpus() if gpu.used <= _TAKEN_SHARE * gpu.total)
    return [name for name in idle if not is_locked(_queue() / f"{name}.device")]


def environment(devices: list[str]) -> dict[str, str]:
    """Returns the variables that confine a process to these devices."""
    names = "" if devices == [CPU] else ",".join(devices)
    return {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # as nvidia-smi counts


class Ticket:
    """A ticket is a job's place in the queue for the CPU, or for `count` GPUs."""

    def __init__(self, number: int, count: int, on_cpu: bool, is_cpu_taken: Callable[[], bool]) -> None:
        self._count, self._on_cpu, self._is_cpu_taken = count, on_cpu, is_cpu_taken
        self._path = _queue() / f"{number:020}.{CPU if on_cpu else 'gpu'}"
        self._lock = FileLock(self._path)
        self._lock.acquire()

    def claim(self, locks: ExitStack, at_once: bool = False) -> list[str]:
        """Returns no devices until it is this job's turn. They stay locked for as long as `held` is open."""
        if not at_once and any(map(is_locked, self._earlier())):
            return []
        if self._on_cpu:
            count, free = 1, [] if self._is_cpu_taken() else [CPU]
        else:
            count, free = self._count, free_gpus()
        with ExitStack() as trial:
            taken = []
            for name in free[:count]:
                with suppress(Timeout):
                    trial.enter_context(FileLock(_queue() / f"{name}.device", blocking=False))
                    taken.append(name)
            if len(taken) < count and not at_once:
                return []
            locks.enter_context(trial.pop_all())
        self.close()
        every = [CPU] if self._on_cpu else [gpu.name for gpu in gpus()]
        return list(dict.fromkeys([*taken, *every]))[:count]

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._lock.release()

    def _earlier(self) -> list[Path]:
        return [path for path in _queue().glob(f"*{self._path.suffix}") if path < self._path]


def _queue() -> Path:
    """All of a user's apps on one machine share the queue. A cluster's machines may share a home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "llmtune", socket.gethostname())
