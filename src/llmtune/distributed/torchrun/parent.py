"""Runs torchrun, and stands in for its processes: it takes their signals and ends as they do."""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
from pydantic import PositiveInt

from llmtune.callbacks import Callback, Cancel
from llmtune.core import processes
from llmtune.core.config.values import convert
from llmtune.errors import ProcessLost, Stopped, UsageError, first_line
from llmtune.result import TrainResult

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_CLEAN_UP = 15  # for the other ranks, once one has failed
_SECONDS_TO_SAVE = 24 * 3600  # or torchrun would kill the ranks 30 seconds after a scheduler's SIGTERM


def processes_to_start(settings: Mapping[str, Any]) -> int:
    """Returns 0 if this process is to train: it is one of a launcher's, or the run needs no other."""
    requested = settings.get("num_processes", settings.get("num-processes"))
    count = convert("num_processes", requested, PositiveInt | None) or 0
    needs_launcher = count > 1 or settings.get("deepspeed") or settings.get("fsdp")
    return count if needs_launcher and "LOCAL_RANK" not in os.environ else 0


def launch(
    count: int, train: Callable[..., TrainResult], settings: Mapping[str, Any], callbacks: Sequence[Any]
) -> TrainResult:
    """Calls `train` in each of `count` processes, none of which outlives this call or this process."""
    watchers = [callback for callback in callbacks if isinstance(callback, Callback)]
    trainer_callbacks = [other for other in callbacks if not isinstance(other, Callback)]
    call = pickled((train, trainer_callbacks), settings, "--num_processes")
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="llmtune-")  # only this user can reach the socket in it
        stack.enter_context(processes.finally_running("rm", "-rf", folder))
        ranks = _Ranks(count, watchers)
        stack.enter_context(processes.handling_signals(ranks.on_signal))
        server = stack.enter_context(socket.create_server(f"{folder}/socket", family=socket.AF_UNIX))
        torchrun = stack.enter_context(_torchrun(count, Path(folder)))
        while len(ranks.pids) < count:
            if wait([server], _SECONDS_BETWEEN_LOOKS):
                worker = stack.enter_context(Connection(server.accept()[0].detach()))
                stack.enter_context(_killing_group(ranks.add(worker)))
                worker.send((sys.path, bool(watchers), call))
            elif torchrun.poll() is not None:
                raise ProcessLost("torchrun could not start the processes. Its error is above.")
        return ranks.supervise(torchrun)


class _Ranks:
    def __init__(self, count: int, callbacks: Sequence[Callback]) -> None:
        self._count, self._callbacks, self._signal = count, callbacks, 0
        self._running: dict[Any, int] = {}  # the rank at the other end of each connection
        self.pids: list[int] = []

    def add(self, worker: Connection) -> int:
        self._running[worker], pid = worker.recv()
        self.pids.append(pid)
        return pid

    def on_signal(self, number: int, _: object) -> None:
        """Passes a signal on to the ranks, which save. A second Ctrl-C stops at once."""
        if len(self.pids) < self._count or number == self._signal == signal.SIGINT:
            raise Stopped(number).as_exit()
        self._signal = number
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def supervise(self, torchrun: subprocess.Popen[bytes]) -> TrainResult:
        """Waits for every rank. The first to fail has the cause, and the others may be waiting for it."""
        results, errors, deadline = {}, [], math.inf
        while (self._running or torchrun.poll() is None) and time.monotonic() < deadline:
            for worker in wait(self._running, _SECONDS_BETWEEN_LOOKS):
                if (outcome := self._receive(worker)) is None:
                    continue
                results[self._running.pop(worker)] = outcome
                if isinstance(outcome, BaseException):
                    errors.append(outcome)
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_CLEAN_UP)
        if errors:
            raise errors[0]
        return results[0]

    def _receive(self, worker: Any) -> Any:
        """Returns a rank's outcome, or None if it has only sent something for the callbacks."""
        try:
            kind, content = worker.recv()
        except (EOFError, ConnectionError):
            return ProcessLost(f"Rank {self._running[worker]} was killed. torchrun names the signal above.")
        if kind == "outcome":
            return content
        is_cancelled = False
        for callback in self._callbacks:
            try:
                getattr(callback, kind)(content)
            except Cancel:
                is_cancelled = True
        with suppress(ConnectionError):  # the next read reports it
            worker.send(is_cancelled)
        return None


def pickled(call: object, settings: Mapping[str, Any], subject: str) -> bytes:
    """Packs a call and its settings for another process. An error's message begins with the `subject`.

    cloudpickle also takes what a script or a notebook defines, so the process need not run that again.
    """
    settings = {
        name: os.fspath(value) if isinstance(value, TrainResult) else value
        for name, value in settings.items()
    }
    if not isinstance(settings.get("model_name_or_path", settings.get("model", "")), str | os.PathLike):
        raise UsageError(f"{subject} cannot train a model in memory. Save it, and give its folder.")
    try:
        return cloudpickle.dumps((call, settings))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"{subject} copies the objects that you gave to each process, and failed: "
            f"{first_line(error)}. Give a function as FILE.py:NAME, and data as a file."
        ) from None


@contextmanager
def _torchrun(count: int, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"),
        *(f"--nproc_per_node={count}", f"--log_dir={folder}", "-m", f"{__package__}.worker"),
        str(folder / "socket"),
    ]
    defaults = {
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_SAVE),
    }
    with processes.child(command, env=defaults | dict(os.environ)) as process:
        yield process


def _killing_group(pid: int) -> AbstractContextManager[int]:
    """torchrun gives each rank a process group of its own, which a kill of torchrun does not reach."""
    return processes.finally_running("/bin/sh", "-c", f"kill -KILL -{pid} 2>/dev/null")
