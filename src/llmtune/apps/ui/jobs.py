"""Starts and watches a command that outlives the app. All that is known of it is in its run's directory."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from llmtune.apps.ui.settings import as_yaml, command_words
from llmtune.core import atomic
from llmtune.core.config.yaml_files import read_mapping
from llmtune.errors import UsageError
from llmtune.runs.store.lock import is_locked

FOLDER = "llmtune_ui"
Command = Literal["train", "eval", "export"]
Wish = Literal["start", "stop", "kill"]
KILLED = "The process was killed, by a person, a restart or a lack of memory."
_LOG_BYTES = 60_000
# What follows a process's own message is its launcher's, which starts with a level and a date.
_MESSAGE = re.compile(r"^llmtune(?: \(rank \d+\))?: error: (.*?)(?=^[WE]\d{4} |\Z)", re.M | re.S)


@dataclass(frozen=True)
class State:
    status: Literal["queued", "running", "done", "stopped", "failed", "killed"]
    root: str  # the folder that relative paths start from
    processes: int
    submitted: int  # in nanoseconds, which also give its place in the queue
    log_start: int  # the log also holds earlier attempts
    devices: list[str] = field(default_factory=list)
    exit_status: int = 0

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running")


@dataclass(frozen=True)
class Job:
    """A run has at most one job of each command. `runner.py` carries it out."""

    run: Path
    command: Command

    def file(self, name: str) -> Path:
        return file_inside(self.run, Path(FOLDER, self.command, name))

    def submit(self, settings: Mapping[str, Any], root: Path, processes: int = 1) -> None:
        if (state := self.state()) and state.is_active:
            raise UsageError(f"`llmtune {self.command}` is already under way for {self.run.name}.")
        log = self.file("log.txt")
        with atomic.saving(root):
            atomic.write(self.file("settings.yaml"), as_yaml(settings))
            self.file("wish").unlink(missing_ok=True)
            log.touch()
            self.save(State("queued", str(root), processes, time.time_ns(), log.stat().st_size))
        with log.open("ab") as errors:
            runner = subprocess.Popen(
                [sys.executable, "-m", "llmtune.apps.ui.runner", self.run, self.command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        assert runner.stdout
        with runner.stdout:
            runner.stdout.readline()  # it now has its place in the queue
        threading.Thread(target=runner.wait, daemon=True).start()

    def state(self) -> State | None:
        if not self.file("state.json").exists():
            return None
        is_alive = is_locked(self.file("lock"))  # first, because a runner saves its last state and then ends
        state = State(**read_mapping(self.file("state.json")))
        return replace(state, status="killed") if state.is_active and not is_alive else state

    def save(self, state: State) -> None:
        atomic.write(self.file("state.json"), json.dumps(asdict(state), indent=2))

    def settings(self) -> dict[str, Any]:
        return read_mapping(self.file("settings.yaml"))

    def words(self, processes: int) -> list[str]:
        """Returns the arguments of Python that run the command."""
        return ["-m", *command_words(self.command, self.settings(), processes, self.file("settings.yaml"))]

    def ask(self, wish: Wish) -> None:
        atomic.write(self.file("wish"), wish)

    def wish(self) -> str | None:
        return self.file("wish").read_text() if self.file("wish").exists() else None

    def log(self, start: int = 0) -> str:
        """Returns the end of the command's output."""
        if not (path := self.file("log.txt")).exists():
            return ""
        with path.open("rb") as file:
            if file.seek(max(start, path.stat().st_size - _LOG_BYTES)) > start:
                file.readline()
            return file.read().decode(errors="replace")

    def error(self, state: State) -> str:
        """Says why the job has failed, and what to do about it."""
        log = self.log(state.log_start)
        if message := _MESSAGE.search(log):
            return message[1].strip()
        if state.status == "killed" or state.exit_status == -signal.SIGKILL:
            return KILLED
        raised = re.search(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", log, re.M)
        cause = raised[1] if raised else f"The process ended with status {state.exit_status}."
        return f"{cause}\nThe log shows where that happened."


def file_inside(run: Path, name: str | Path) -> Path:
    if not (path := run / name).resolve().is_relative_to(run):
        raise UsageError(f"{path} is a link out of its run.")
    return path


def warnings_in(log: str) -> list[str]:
    return re.findall(r"^Warning: (.*(?:\n  .*)*)", log, re.M)
