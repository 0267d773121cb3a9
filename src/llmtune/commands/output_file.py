"""Opens the file that a command writes its results to."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

from llmtune.errors import UsageError

Line = dict[str, Any]


class OutputFile:
    """An output is checked before the work starts, and replaced only once there is something to write."""

    def __init__(self, name: str, data: Iterable[Path], flag: str = "--output_file") -> None:
        self.path = path = Path(name)
        self._flag = flag
        if path.exists() and any(map(path.samefile, data)):
            raise UsageError(f"{flag} {name} would overwrite the data. Choose another file.")
        nearest = next(ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists())
        is_wrong_kind = path.is_dir() if path.exists() else not nearest.is_dir()
        if is_wrong_kind or not os.access(nearest, os.W_OK):
            raise UsageError(f"{flag} {name} is a folder, or cannot be written.")

    @contextmanager
    def writing(self, mode: Literal["w", "a"] = "w") -> Iterator[TextIO]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(mode, encoding="utf-8", errors="backslashreplace", buffering=1) as file:
                yield file
        except OSError as error:
            raise UsageError(f"Cannot write {self._flag} {self.path}: {error.strerror}.") from None
