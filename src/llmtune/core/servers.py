"""Starts another program's HTTP server, waits for it, and leaves none of its processes behind."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import psutil

from llmtune.core import processes
from llmtune.errors import UsageError

LOOPBACK = "127.0.0.1"
_SECONDS_TO_STOP, _TICK = 10, 0.2


class Address(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        """Returns the URL that a client on this machine connects to."""
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def request(self, path: str, body: Any = None, timeout: float | None = None) -> httpx2.Response:
        """Sends a request, and never through a proxy."""
        method = "GET" if body is None else "POST"
        return httpx2.request(method, self.url + path, json=body, timeout=timeout, trust_env=False)


def free_address(host: str = LOOPBACK, port: int = 0) -> Address:
    """Refuses a port that is taken. Port 0 chooses one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as trial:
            return Address(host, trial.getsockname()[1])
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host."
        ) from None


def find_program(name: str, first: Sequence[Path] = ()) -> str | None:
    """Looks in the `first` folders, in this Python's environment, and on the PATH."""
    folders = [*first, Path(sys.executable).parent, *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found and str(Path(found).absolute())


@contextmanager
def running(command: Sequence[str], address: Address, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the process once its /health answers, or once it has ended. `options` are Popen's."""
    with started(command, **options) as process:
        wait_until_ready(process, address)
        yield process


def wait_until_ready(process: subprocess.Popen[bytes], address: Address) -> bool:
    """Returns false if the process has ended instead."""
    while process.poll() is None and not _is_healthy(address):
        time.sleep(_TICK)
    return process.poll() is None


@contextmanager
def started(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the process at once. When the block ends, it is asked to stop before it is killed."""
    with processes.child(command, **options) as process:
        group = os.getpgid(process.pid)
        try:
            yield process
        finally:  # a second Ctrl-C cuts this short
            process.send_signal(signal.SIGINT)
            deadline = time.monotonic() + _SECONDS_TO_STOP
            while _has_members(group) and time.monotonic() < deadline:
                time.sleep(_TICK)


def _has_members(group: int) -> bool:
    """Tells whether the group has a living process besides its leader, which only waits to kill it."""
    for process in psutil.process_iter(["status"]):
        with suppress(OSError):
            is_alive = process.info["status"] != psutil.STATUS_ZOMBIE
            if is_alive and process.pid != group and os.getpgid(process.pid) == group:
                return True
    return False


def _is_healthy(address: Address) -> bool:
    try:
        return address.request("/health", timeout=5).is_success
    except httpx2.TransportError:
        return False
