"""Holds back SIGTERM and Ctrl-C until the run can save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llmtune.distributed import ranks

_NOTICE = b"\nSaving after this step. Press Ctrl-C again to stop at once.\n"


class Stopped(Exception):
    """The run has saved, and ends because of a signal."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)

    def as_exit(self) -> BaseException:
        """Returns what the signal would have done to the program."""
        return KeyboardInterrupt() if self.signal == signal.SIGINT else SystemExit(128 + self.signal)


class Signals:
    def __init__(self) -> None:
        self._received = 0

    def raise_if_received(self) -> None:
        """Raises on every rank if any of them has received a signal."""
        if number := ranks.highest(self._received):
            raise Stopped(number)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        # Python delivers signals only to the main thread.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if number == self._received == signal.SIGINT:  # launchers repeat a SIGTERM, but only people this
            raise KeyboardInterrupt
        if not self._received and ranks.index() == 0:
            with suppress(OSError):
                os.write(2, _NOTICE)  # `print` may be what the signal interrupted
        self._received = number
