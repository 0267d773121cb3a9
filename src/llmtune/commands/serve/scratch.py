"""Provides the folder for the merged or converted copy that is served, and never leaves it behind."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from llmtune.core import processes
from llmtune.errors import UsageError


@contextmanager
def scratch_folder(cache_dir: str | None) -> Iterator[Path]:
    """Yields a folder in the cache, because the system's temporary one may be too small for a model."""
    parent = Path(cache_dir or HF_HOME).resolve() / "llmtune"
    folder = parent / f"serve-{uuid.uuid4().hex}"
    lock = folder.with_suffix(".lock")
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(parent)
            stack.enter_context(FileLock(lock))
            stack.enter_context(processes.finally_running("/bin/rm", "-rf", str(folder), str(lock)))
            folder.mkdir()
        except OSError as error:
            raise UsageError(f"Cannot write in {parent}: {error.strerror}. Set --cache_dir.") from None
        yield folder


def _remove_abandoned(parent: Path) -> None:
    """A power cut, or the end of a container, leaves no process to clean up."""
    for lock in parent.glob("serve-*.lock"):
        with suppress(OSError), FileLock(lock, blocking=False):  # which fails while its server runs
            shutil.rmtree(lock.with_suffix(""))
            lock.unlink()
