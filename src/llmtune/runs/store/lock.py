"""Keeps a second run out of a directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from llmtune.core.atomic import SCRATCH
from llmtune.core.file_names import LOCK
from llmtune.errors import UsageError

_SECONDS_FOR_A_LOOK = 0.3  # `is_held` takes the lock for a moment


def is_held(run: Path) -> bool:
    """Tells whether a process is writing to the run."""
    return is_locked(run / LOCK)


def is_locked(file: Path) -> bool:
    if not file.exists():
        return False
    try:
        with FileLock(file, blocking=False):
            return False
    except (Timeout, OSError):
        return True


def holder(run: Path) -> psutil.Process | None:
    """Finds the process that writes to the run, if it is on this machine and is this user's."""
    file = str(run.resolve() / LOCK)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and any(opened.path == file for opened in process.open_files()):
                return process
    return None


@contextmanager
def holding(run: Path, flag: str = "--output_dir") -> Iterator[None]:
    """Holds an OS lock, which ends with its process. New folders that stay unused are removed afterwards."""
    new_folders = [folder for folder in (run, *run.parents) if not folder.exists()]
    lock = FileLock(run / LOCK, timeout=_SECONDS_FOR_A_LOOK)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another run is writing to {run}. Stop it, or choose another {flag}.") from None
    except OSError as error:
        raise UsageError(f"Cannot save to {flag} {run}: {error.strerror}.") from None
    try:
        shutil.rmtree(run / SCRATCH, ignore_errors=True)
        yield
    finally:
        shutil.rmtree(run / SCRATCH, ignore_errors=True)
        with suppress(OSError):
            (run / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
