"""Holds back SIGTERM and Ctrl-C until the run can save."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llmtune.core.processes import handling_signals, is_main_thread
from llmtune.distributed.mesh import mesh
from llmtune.errors import Stopped

_NOTICE = b"\nSaving after this step. Press Ctrl-C again to stop at once.\n"
_received = 0


def received() -> int:
    """Returns the signal that is being held back on this rank, or 0."""
    return _received


def raise_if_received() -> None:
    """Raises on every rank if any of them has received a signal."""
    if number := mesh.all_reduce_max(_received):
        raise Stopped(number)


@contextmanager
def held_back() -> Iterator[None]:
    global _received
    try:
        with handling_signals(_note):
            yield
    finally:
        _received = 0 if is_main_thread() else _received


def can_interrupt() -> bool:
    return is_main_thread() and hasattr(signal, "pthread_kill")


def _note(number: int, _: object) -> None:
    global _received
    if number == _received == signal.SIGINT:  # launchers repeat a SIGTERM, but only people this
        raise KeyboardInterrupt
    if not _received and mesh.rank == 0:
        with suppress(OSError):
            os.write(2, _NOTICE)  # `print` may be what the signal interrupted
    _received = number
