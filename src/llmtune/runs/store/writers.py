"""Finds out whether the nodes of a job share the run's directory, and locks each copy of it."""

import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from llmtune.core import atomic
from llmtune.distributed.mesh import mesh
from llmtune.runs.store import lock


def lock_copies(run: Path, is_first_of_node: bool, locks: ExitStack) -> bool:
    """Returns whether each node has its own copy, or rank 0 alone writes. Every rank must call this."""

    def lock_and_mark() -> str:
        locks.enter_context(lock.holding(run))
        if mesh.size > 1:
            with atomic.saving(run):
                atomic.staging(run, mark).touch()
        return mark

    def sees(name: str) -> bool:
        with suppress(OSError):
            # This makes the folders, without which NFS might still remember that there were none.
            return atomic.staging(run, name).exists()
        return False

    mark = uuid.uuid4().hex
    first_mark = mesh.gather(lambda: lock_and_mark() if mesh.rank == 0 else "")[0]
    if mesh.size == 1 or all(mesh.gather(lambda: sees(first_mark))):
        return False
    mesh.gather(lambda: locks.enter_context(lock.holding(run)) if is_first_of_node and mesh.rank else None)
    return True
