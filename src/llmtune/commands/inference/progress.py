"""Writes the lines of `predict` so that the same command continues a job that was stopped in any way.

A folder beside the file says how many of the file's bytes are complete. It is removed when the job ends.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from pydantic import BaseModel, Field, ValidationError

from llmtune.commands.output_file import Line, OutputFile
from llmtune.core import atomic
from llmtune.core.text import as_line, counted
from llmtune.data.examples import as_json_text
from llmtune.errors import UsageError
from llmtune.runs.store import lock

logger = logging.getLogger(__name__)

_STATE = "progress"


class Identity(BaseModel):
    """Holds all that decides a job's lines."""

    settings: dict[str, Any] = {}
    inputs: dict[str, Any] = {}  # the digests of the models and the data, by flag
    code: dict[str, str] = {}  # those of the reward functions' files

    def changes_in(self, new: "Identity") -> list[str]:
        changes = [
            f"--{name} was {json.dumps(value)}, and is now {json.dumps(new.settings.get(name))}."
            for name, value in self.settings.items()
            if new.settings.get(name) != value
        ]
        changed = (name for name, digest in self.inputs.items() if new.inputs.get(name) != digest)
        return changes or [f"--{name} has changed." for name in changed]  # a setting may change the prompts


class Progress(BaseModel):
    identity: Identity = Identity()
    day: date = Field(default_factory=date.today)  # on which the job began, which some templates print
    records: int = 0  # that are done
    lines: int = 0
    size: int = 0  # of those lines, in bytes
    digest: str = ""
    counts: Counter[str] = Counter()

    @classmethod
    def of(cls, output_file: str | Path | None) -> "Progress":
        """Reads how far an unfinished job has come. One whose file was deleted starts again."""
        if not (output_file and Path(output_file).is_file()):
            return cls()
        state = _folder_of(output_file) / _STATE
        try:
            return cls.model_validate_json(state.read_bytes())
        except FileNotFoundError:
            return cls()
        except (OSError, ValidationError):
            raise _refusal(output_file, [f"{state} cannot be read."]) from None


class LineWriter:
    """Leaves the file as it is until there is something to add. A pipe or a device cannot be continued."""

    def __init__(self, output: OutputFile | None, progress: Progress) -> None:
        self.progress, self._output, self._digest = progress, output, xxhash.xxh3_128()
        is_file = output and (output.path.is_file() or not output.path.exists())
        self._folder = _folder_of(output.path) if output and is_file else None
        self._stack = ExitStack()
        self._file: BinaryIO | None = None

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Keeps other jobs away from the file, and takes over the progress of an unfinished one."""
        with self._stack:
            if self._output and self._folder:
                self._stack.enter_context(lock.holding(self._folder, "--output_file"))
                if (earlier := Progress.of(self._output.path)).records:
                    self._resume(self._output.path, earlier)
            yield
            if self._folder:
                (self._folder / _STATE).unlink()
        if self._folder:
            with suppress(OSError):  # the next job may be in it already
                self._folder.rmdir()

    def earlier_lines(self) -> Iterator[Line]:
        if self._output and self.progress.size:
            yield from map(json.loads, _first_lines(self._output.path, self.progress.size))

    def add(self, lines: Sequence[Line], records: int) -> None:
        """Appends the lines that complete this many records."""
        progress = self.progress
        if self._output:
            file = self._file = self._file or self._open(self._output)
            for line in lines:
                data = f"{as_line(line, as_json_text)}\n".encode(errors="backslashreplace")
                self._digest.update(data)
                progress.size += file.write(data)
            file.flush()
        progress.records, progress.lines = records, progress.lines + len(lines)
        if self._folder:
            os.fsync(file.fileno())
            progress.digest = self._digest.hexdigest()
            atomic.write(self._folder / _STATE, progress.model_dump_json())

    def _open(self, output: OutputFile) -> BinaryIO:
        if self._folder and not self.progress.records:  # what a job with a deleted file has left
            (self._folder / _STATE).unlink(missing_ok=True)
        file = self._stack.enter_context(output.writing("a" if self._folder else "w")).buffer
        if self._folder:
            file.truncate(self.progress.size)
        return file

    def _resume(self, path: Path, earlier: Progress) -> None:
        identity = self.progress.identity
        if changes := earlier.identity.changes_in(identity):
            raise _refusal(path, [*changes, "To continue, put that back."])
        for line in _first_lines(path, earlier.size):
            self._digest.update(line)
        if self._digest.hexdigest() != earlier.digest:
            raise _refusal(path, ["Its lines have been changed."])
        for name, digest in identity.code.items():
            if earlier.identity.code.get(name) != digest:  # mending it is a common reason to continue
                logger.warning("%s has changed. The records that are done keep their earlier scores.", name)
        self.progress = earlier.model_copy(update={"identity": identity})
        logger.info("Continuing %s after %s.", path, counted(earlier.records, "record"))


def _folder_of(output_file: str | Path) -> Path:
    return Path(f"{os.path.realpath(output_file)}.unfinished")


def _first_lines(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(size - file.tell()):
            yield line


def _refusal(output_file: str | Path, reasons: list[str]) -> UsageError:
    return UsageError(
        "\n  ".join([f"Cannot continue the unfinished job in {output_file}:", *reasons])
        + "\nTo start again, delete that file or choose another --output_file."
    )
