"""Keeps the user's code in a worker process, so that the run outlives whatever that code does."""

import atexit
import gc
import json
import os
import random
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import numpy as np
import torch

from llmtune.core import compat, processes
from llmtune.errors import RewardError, UsageError
from llmtune.rewards.user_code.calling import CodeSpec, Modules
from llmtune.rewards.user_code.time_limit import TimeLimit

Result = TypeVar("Result")

_SECONDS_TO_EXIT = 5
_MAIN = f"""
import gc, json, sys
gc.disable()
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve
serve()
"""


@dataclass
class Namespace:
    """Holds what the user's code keeps between calls."""

    modules: Modules = field(default_factory=dict)
    environments: list[Any] = field(default_factory=list)
    report: Callable[[Any], None] = print  # passes a partial result to the caller's `on_report`


class WorkerDied(RewardError):
    """The worker has ended, and the state of the user's code with it."""


class Host:
    """Code from files gets a worker. Any Python object keeps all the code here, as it may share state."""

    def __init__(self, code: Iterable[CodeSpec | None]) -> None:
        is_local = os.name != "posix" or any(map(callable, code))
        self._namespace = Namespace() if is_local else None
        self._worker: _Worker | None = None

    def call(
        self, job: Callable[..., Result], *arguments: Any, on_report: Callable[[Any], None] = print
    ) -> Result:
        """Returns `job(namespace, *arguments)`, from where the code lives. The job sets its time limit."""
        if self._namespace:
            self._namespace.report = on_report
            return job(self._namespace, *arguments)
        worker, self._worker = self._worker or _Worker(), None  # it is kept only if it answers
        outcome = worker.ask(job, arguments, on_report)
        self._worker = worker
        if isinstance(outcome, UsageError):
            raise outcome
        return outcome


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        path, descriptor = json.dumps(list(map(str, sys.path))), theirs.fileno()
        self._stack = ExitStack()
        with theirs:
            command = [sys.executable, "-Pu", "-c", _MAIN, path, str(descriptor)]
            self._process = self._stack.enter_context(processes.child(command, pass_fds=[descriptor]))
        weakref.finalize(self, _close, self._connection, self._process, self._stack)

    def ask(self, job: Callable[..., Any], arguments: Any, on_report: Callable[[Any], None]) -> Any:
        try:
            self._connection.send((job, arguments, _random_state()))
            while True:
                value, random_state = TimeLimit(None).run(self._connection.recv)
                if random_state:
                    _set_random_state(random_state)
                    return value
                on_report(value)
        except BaseException as error:
            self._stack.close()
            if not isinstance(error, EOFError | ConnectionError):
                raise
            raise WorkerDied(
                "it ran past its time limit and could not be interrupted, or it crashed. The output above "
                "may say where."
            ) from None


def _close(connection: Connection, process: subprocess.Popen[bytes], stack: ExitStack) -> None:
    """Lets the worker exit by itself, so that the files of the user's code are flushed."""
    with stack, connection, suppress(OSError, subprocess.TimeoutExpired):
        connection.send(None)
        process.wait(_SECONDS_TO_EXIT)


def serve() -> None:
    """Is the worker's main function."""
    gc.freeze()  # collecting the libraries' objects would slow its start
    atexit.register(gc.unfreeze)  # or Triton would print its objects as leaked
    gc.enable()
    connection = Connection(int(sys.argv[2]))
    os.set_inheritable(connection.fileno(), False)  # or a tool's subprocess would hide the worker's end
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process of the job
        signal.signal(number, lambda *_: None)
    compat.set_cuda_device_lazily(int(os.environ.get("LOCAL_RANK", "0")))
    sender = ThreadPoolExecutor(1)  # on which no interrupt can cut a message in two
    namespace = Namespace(report=lambda value: sender.submit(connection.send, (value, None)).result())
    with suppress(EOFError):
        for job, arguments, random_state in iter(connection.recv, None):
            _set_random_state(random_state)
            try:
                outcome = job(namespace, *arguments)
            except UsageError as error:
                outcome = error
            sender.submit(connection.send, (outcome, _random_state())).result()


def _random_state() -> tuple[Any, ...]:
    """The worker draws from the run's generators, which --seed sets and a checkpoint stores."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def _set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.from_numpy(state[2]))
