"""Limits the time of the user's code: it is interrupted, and if it still goes on, its process ends."""

import asyncio
import faulthandler
import functools
import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from llmtune.distributed import signals
from llmtune.errors import Stopped

Result = TypeVar("Result")

_GRACE, _PATIENCE, _TICK = 5, 20, 0.1  # seconds: to finish after a signal, to give way, between two looks
_FOREVER = 1e8  # the system's timers take no infinity
_PLUMBING = (str(Path(__file__).parent), str(Path(asyncio.__file__).parent))


class TimedOut(BaseException):
    """It is no `Exception`, so that the interrupted code does not catch it by accident."""


class TimeLimit:
    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._deadline = min(seconds or _FOREVER, _FOREVER), math.inf
        self._interrupts = signals.can_interrupt()

    def run(self, function: Callable[[], Result]) -> Result:
        """Raises `TimedOut` once the time is over, or `Stopped` soon after a held-back signal.

        The function stays on the main thread, and SIGALRM stays free, because math-verify needs both.
        """
        try:
            return self._interrupting(function) if self._interrupts else self._abandoning(function)
        except TimedOut:
            if signals.received():
                raise Stopped(signals.received()) from None
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()

    def restart(self, seconds: float | None = None) -> None:
        """Counts the time from now."""
        seconds = seconds or self._seconds
        self._deadline = time.monotonic() + seconds
        # Neither of these timers needs the GIL, which the code may hold.
        patience = min(_PATIENCE, 3 + self._seconds)
        faulthandler.dump_traceback_later(seconds + patience, exit=True, file=2)
        if self._interrupts:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _TICK)

    def _is_over(self) -> bool:
        if signals.received() and self._deadline > time.monotonic() + _GRACE:
            self.restart(_GRACE)
        return time.monotonic() > self._deadline

    def _interrupting(self, function: Callable[[], Result]) -> Result:
        done, tracer = threading.Event(), sys.gettrace()
        main, next_interrupt = threading.get_ident(), 0.0

        def watch() -> None:  # the CPU timer stands still while the code waits
            while not done.wait(_TICK):
                if self._is_over():
                    signal.pthread_kill(main, signal.SIGVTALRM)

        def interrupt(_: int, frame: FrameType | None) -> None:
            nonlocal next_interrupt
            if time.monotonic() > max(self._deadline, next_interrupt):
                next_interrupt = time.monotonic() + 1  # cleaning up may hang too
                _raise_again_if_caught(frame)
                raise TimedOut

        handler = signal.signal(signal.SIGVTALRM, interrupt)
        watcher = threading.Thread(target=watch, daemon=True)
        try:
            self.restart()
            watcher.start()
            result = function()
            if next_interrupt:  # the code has swallowed one, and its result may be cut short
                raise TimedOut
            return result
        finally:
            next_interrupt = math.inf
            sys.settrace(tracer)
            done.set()
            watcher.join()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)

    def _abandoning(self, function: Callable[[], Result]) -> Result:
        self.restart()
        return on_side_thread(function, self._is_over)


def on_side_thread(function: Callable[[], Result], is_over: Callable[[], bool] = bool) -> Result:
    """Runs all functions on one thread, since their state may be bound to it, until one of them hangs."""
    future: futures.Future[Result] = futures.Future()
    _side_thread(os.getpid(), threading.get_ident()).put((function, future))
    try:
        while not futures.wait([future], _TICK).done:
            if is_over():
                raise TimedOut
    except BaseException:
        _side_thread.cache_clear()
        raise
    return future.result()


@functools.cache
def _side_thread(process: int, thread: int) -> queue.SimpleQueue[Any]:
    """It is a daemon, because a pool's thread that hangs would keep the program from ending."""
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def work() -> None:
        for function, future in iter(jobs.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return jobs


def _raise_again_if_caught(frame: FrameType | None) -> None:
    """A retry loop with a bare `except` then ends at its next line outside the handler."""

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and sys.exception() is None:
            raise TimedOut
        return trace

    while frame and frame.f_code is not TimeLimit.run.__code__:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            frame.f_trace = trace
        frame = frame.f_back
    sys.settrace(lambda *_: None)
