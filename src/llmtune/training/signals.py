"""Holds back SIGTERM and Ctrl-C until the run can save, and interrupts a user's code that hangs."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llmtune.distributed import ranks
from llmtune.errors import Stopped

_NOTICE = b"\nSaving after this step. Press Ctrl-C again to stop at once.\n"
_LAST_WORDS = b"\nllmtune: a reward function cannot be interrupted, so the run ends without saving.\n"
_GRACE, _PATIENCE, _TICK = 5, 20, 0.1  # seconds: to finish after a signal, to give way, between two looks
_received = 0


class TimedOut(BaseException):
    """It is no `Exception`, so that the interrupted code does not catch it by accident."""


def raise_if_received() -> None:
    """Raises on every rank if any of them has received a signal."""
    if number := ranks.highest(_received):
        raise Stopped(number)


@contextmanager
def held_back() -> Iterator[None]:
    global _received
    numbers = (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ()
    earlier = {number: signal.signal(number, _note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received = 0 if earlier else _received


def can_interrupt() -> bool:
    return _is_main_thread() and hasattr(signal, "pthread_kill")


@contextmanager
def interruptible(seconds: float | None) -> Iterator[None]:
    """Raises `TimedOut` in the block after so many seconds, or `Stopped` soon after a held-back signal.

    The block stays on the main thread, and SIGALRM stays free, because graders such as math-verify need both.
    """
    if not can_interrupt():
        yield
        return
    done, main, deadline = threading.Event(), threading.get_ident(), time.monotonic() + (seconds or math.inf)

    def watch() -> None:
        due, sent = deadline, -math.inf
        while not done.wait(_TICK):
            now = time.monotonic()
            due = min(due, now + _GRACE) if _received else due
            if now > due + _PATIENCE:
                os.write(2, _LAST_WORDS)
                os._exit(128 + _received if _received else 2)
            if now >= max(due, sent + 1):  # again and again, since cleaning up may hang too
                signal.pthread_kill(main, signal.SIGVTALRM)
                sent = now

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise TimedOut

    earlier, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except TimedOut:
        if _received:
            raise Stopped(_received) from None
        raise
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, earlier or signal.SIG_DFL)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # Python delivers signals only there


def _note(number: int, _: object) -> None:
    global _received
    if number == _received == signal.SIGINT:  # launchers repeat a SIGTERM, but only people this
        raise KeyboardInterrupt
    if not _received and ranks.index() == 0:
        with suppress(OSError):
            os.write(2, _NOTICE)  # `print` may be what the signal interrupted
    _received = number
