"""Defines the errors that blame the input, or a signal, rather than the program."""

import difflib
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from llmtune.core.redaction import redact


class UsageError(ValueError):
    """The user made a mistake in a flag, file or record. The message names it and gives the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class RolloutError(UsageError):
    """A rollout failed. The weights are unharmed, so the run saves before it ends."""


class RewardError(RolloutError):
    """A reward failed."""


class ProcessLost(RuntimeError):
    """Another process of the job has ended, or no longer answers. The message says which."""


class Refusals:
    """Collects mistakes, so that the user learns of them all at once."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, message: str) -> None:
        self._messages.append(message)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        if self._messages:
            raise UsageError("\n".join(self._messages))


class Stopped(Exception):
    """A signal ends the run."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)

    def as_exit(self) -> BaseException:
        """Returns what the signal would have done to the program."""
        return KeyboardInterrupt() if self.signal == signal.SIGINT else SystemExit(128 + self.signal)


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence to append to an error, or nothing if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.65)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_lost_peer(error: BaseException) -> bool:
    """Tells whether the error only says that another process of the job has ended."""
    signs = r"gloo.*(closed by peer|reset by peer|Broken pipe)|remote process exited"
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))
