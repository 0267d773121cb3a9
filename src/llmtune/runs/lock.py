"""Keeps a second run out of a directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llmtune.atomic import SCRATCH
from llmtune.errors import UsageError

_FILE = ".llmtune.lock"


def is_held(run: Path) -> bool:
    """Tells whether a process is writing to the run."""
    if not (run / _FILE).exists():
        return False
    try:
        with FileLock(run / _FILE, blocking=False):
            return False
    except (Timeout, OSError):
        return True


@contextmanager
def holding(run: Path) -> Iterator[None]:
    """Holds an OS lock, which ends with its process. New folders that stay unused are removed afterwards."""
    new_folders = [folder for folder in (run, *run.parents) if not folder.exists()]
    lock = FileLock(run / _FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(
            f"Another run is writing to {run}. Stop it, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot save to --output_dir {run}: {error.strerror}.") from None
    try:
        shutil.rmtree(run / SCRATCH, ignore_errors=True)
        yield
    finally:
        shutil.rmtree(run / SCRATCH, ignore_errors=True)
        with suppress(OSError):
            (run / _FILE).unlink()
        lock.release()
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
