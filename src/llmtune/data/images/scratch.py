"""Holds a stream's images on the disk only for as long as they can be trained on."""

import itertools
import re
import secrets
import shutil
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from llmtune.core import scratch
from llmtune.distributed.mesh import mesh

_IN_A_PATH = re.compile(r"stream-[0-9a-f]{32}[\\/]+\d+[\\/]+")


def without_scratch(text: str) -> str:
    """Takes the scratch folders out of the paths in a text, because a resumed run has other ones."""
    return _IN_A_PATH.sub("", text)


class Scratch:
    """A scratch area has a folder for each window of a stream. All ranks write there, and the first deletes.

    The first folder stays to the end, because evaluation and the run's samples read its images.
    """

    def __init__(self, parent: Path) -> None:
        self._root = parent / f"stream-{mesh.gather(lambda: secrets.token_hex(16))[0]}"
        self._numbers, self.folders = itertools.count(), list[Path]()
        self._deletes = mesh.rank == 0
        self._remove: Callable[[], object] = lambda: None
        if self._deletes:
            with suppress(OSError):  # the first image reports a cache that cannot be written
                self._remove = weakref.finalize(self, scratch.remove, scratch.claim(self._root))
        self.add_folder()

    def add_folder(self) -> None:
        """Starts the folder that new images go into."""
        self.folders.append(self._root / str(next(self._numbers)))

    def keep_only(self, needed: Collection[Path]) -> None:
        """Deletes the other folders between the first and the newest. No rank may still be reading them."""
        for folder in [folder for folder in self.folders[1:-1] if folder not in needed]:
            self.folders.remove(folder)
            if self._deletes:
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self.folders.clear()
        self._remove()
