"""Cleans up after this process however it ends, even by SIGKILL."""

import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # Python delivers signals only there


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Gives SIGTERM and Ctrl-C to the handler, if this thread can receive them."""
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, replaced in previous.items():
            signal.signal(number, replaced or signal.SIG_DFL)


@contextmanager
def finally_running(*command: str) -> Iterator[int]:
    """Runs the command when the block or this process ends. Yields the process group that it will run in."""
    # The shell waits for the end of a pipe, which the kernel closes if this process cannot.
    script = 'trap "" HUP INT TERM; read line; "$@"'
    shell = subprocess.Popen(
        ["/bin/sh", "-c", script, "sh", *command], stdin=subprocess.PIPE, process_group=0
    )
    try:
        yield shell.pid
    finally:
        shell.communicate(b"\n")  # a fork of this process may still hold the pipe open


@contextmanager
def child(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a process that is killed with its descendants when the block or this process ends.

    It has a process group of its own, so a Ctrl-C does not reach it. `options` are Popen's.
    """
    with finally_running("kill", "-KILL", "0") as group:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=group, **options)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
