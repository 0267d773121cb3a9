"""Runs what needs torch in other processes, so that the app starts at once and can end any of that work.

Each worker is forked from a server that has the libraries imported.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import weakref
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from llmtune.errors import UsageError

_CONTEXT = multiprocessing.get_context("forkserver")
_workers: weakref.WeakSet["Worker"] = weakref.WeakSet()


class Superseded(Exception):
    """The worker was closed, because its answer is no longer wanted."""


def warm_up() -> None:
    # Without this, a library that looks for a GPU as it is imported would keep a fork from using one.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    _CONTEXT.set_forkserver_preload(["llmtune.apps.ui.work"])
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the app, which ends its workers
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, handler)


def close_all(only_with_weights: bool = False) -> None:
    for worker in list(_workers):
        if worker.has_weights or not only_with_weights:
            worker.close()


class Worker:
    """A worker calls the methods of a `work.Work`, one at a time. Its process starts with the first call."""

    def __init__(self, has_weights: bool = False) -> None:
        self.has_weights, self.is_closed = has_weights, False
        self.warnings: list[str] = []  # of the last call
        self._connection, self._other_end = _CONTEXT.Pipe()
        self._process: BaseProcess | None = None
        self._turn = asyncio.Lock()
        _workers.add(self)

    async def call(self, method: str, *args: Any, on_piece: Callable[[Any], object] | None = None) -> Any:
        async with self._turn:
            self.warnings = []
            try:
                if not self._process:
                    await asyncio.to_thread(self._start)
                self._connection.send((method, args))
                while True:
                    match await asyncio.to_thread(self._connection.recv):
                        case _ if self.is_closed:
                            raise Superseded
                        case "piece", piece if on_piece:
                            on_piece(piece)
                        case "warning", text if text not in self.warnings:
                            self.warnings.append(text)
                        case "error", text:
                            raise UsageError(text)
                        case "result", result:
                            return result
            except (EOFError, OSError):
                if self.is_closed:
                    raise Superseded from None
                self.close()
                raise UsageError("The process that did this has died, perhaps for lack of memory.") from None

    def interrupt(self) -> None:
        """Ends a call that sends pieces."""
        with contextlib.suppress(OSError):
            self._connection.send(None)

    def close(self) -> None:
        self.is_closed = True
        if self._process:
            self._process.kill()

    def _start(self) -> None:
        process = _CONTEXT.Process(target=_serve, args=(self._other_end,))
        with self._other_end:
            process.start()  # which waits for the server's imports
        self._process = process
        if self.is_closed:
            process.kill()


def _serve(connection: Connection) -> None:
    from llmtune.apps.ui import work

    work.serve(connection)
