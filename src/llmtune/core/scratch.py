"""Marks a scratch folder as in use with a lock beside it, so that an abandoned one can be removed."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock


def claim(folder: Path) -> FileLock:
    """Locks a folder that is named KIND-ID, and removes those of its kind that killed processes have left."""
    for file in folder.parent.glob(f"{folder.name.partition('-')[0]}-*.lock"):
        with suppress(OSError):  # such as the Timeout of a lock that is held
            (abandoned := FileLock(file)).acquire(blocking=False)
            remove(abandoned)
    (lock := FileLock(folder.with_suffix(".lock"), thread_local=False)).acquire()
    return lock


def remove(lock: FileLock) -> None:
    if lock.is_locked:  # which it is not in a forked process
        shutil.rmtree(Path(lock.lock_file).with_suffix(""), ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
