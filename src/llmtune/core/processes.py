"""Cleans up after this process however it ends, even by SIGKILL."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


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
