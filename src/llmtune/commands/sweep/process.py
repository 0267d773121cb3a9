"""Calls a function in a new process, which has its own GPUs, may crash alone, and never outlives this one."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from llmtune.core import console, processes
from llmtune.core.redaction import redact
from llmtune.distributed.torchrun.parent import pickled
from llmtune.errors import ProcessLost, UsageError, first_line

_SECONDS_TO_EXIT = 60


@dataclass(frozen=True)
class Call:
    process: subprocess.Popen[bytes]
    file: IO[bytes]  # the process replaces the call in it with the outcome

    def result(self) -> Any:
        """Waits for the function's result, or raises its error."""
        status = self.process.wait()
        self.file.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):  # it was killed as it wrote
            kind, content = pickle.load(self.file)
            if kind == "error":
                raise content
            if kind == "result":
                return content
        if status == -signal.SIGKILL:
            raise ProcessLost("The process was killed, perhaps for lack of memory.")
        raise ProcessLost(f"The process ended with status {status}.")


@contextmanager
def calling(function: Callable[..., Any], settings: Mapping[str, Any], **options: Any) -> Iterator[Call]:
    """Starts `function(**settings)`. `options` are Popen's."""
    with tempfile.TemporaryFile(buffering=0) as file:  # it has no name, since the settings may hold a token
        pickle.dump(("call", (sys.path, pickled(function, settings, "A sweep"))), file)
        command = [sys.executable, "-Pu", "-m", __name__, str(file.fileno())]
        with processes.child(command, pass_fds=[file.fileno()], **options) as process:
            yield Call(process, file)


def answer(descriptor: int) -> None:
    with open(descriptor, "r+b", closefd=False) as file:
        file.seek(0)
        _, (sys.path[:], call) = pickle.load(file)
        try:
            function, settings = pickle.loads(call)
            with console.showing_notices():
                outcome = "result", function(**settings)
        except (UsageError, ProcessLost) as error:
            outcome = "error", error
        except Exception as error:  # it may not pickle, and its traceback never does
            print(redact(traceback.format_exc()), file=sys.stderr)
            outcome = "error", ProcessLost(redact(f"{type(error).__name__}: {first_line(error)}"))
        file.truncate(file.seek(0))
        pickle.dump(outcome, file)


if __name__ == "__main__":
    watchdog = threading.Timer(_SECONDS_TO_EXIT, os._exit, [1])  # a reward may have left a hung thread
    watchdog.daemon = True
    try:
        answer(int(sys.argv[1]))
    finally:
        watchdog.start()
