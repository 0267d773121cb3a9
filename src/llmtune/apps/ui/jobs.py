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
from typing import Any, Literal, get_args

from filelock import FileLock

from llmtune.apps.ui.settings import as_yaml, command_words
from llmtune.core import atomic
from llmtune.core.config.yaml_files import read_mapping
from llmtune.errors import UsageError
from llmtune.runs.store.lock import is_locked

FOLDER = "llmtune_ui"
Command = Literal["train", "eval", "export"]
Wish = Literal["kill", "stop", "start"]  # each overrules those after it
KILLED = "The process was killed, by a person, a restart or a lack of memory."
_NOUNS = {"train": "The training", "eval": "An evaluation", "export": "An export"}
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
        """Of several tabs or apps that submit at once, one starts the job and the others are refused."""
        with FileLock(self.file("submitting")):
            if (state := self._saved()) and state.is_active and is_locked(self.file("lock")):
                raise UsageError(f"{_NOUNS[self.command]} of {self.run.name} is already under way.")
            atomic.write(self.file("settings.yaml"), as_yaml(settings))
            for wish in get_args(Wish):
                self.file(wish).unlink(missing_ok=True)
            (log := self.file("log.txt")).touch()
            self.save(State("queued", str(root), processes, time.time_ns(), log.stat().st_size))
            self._start_runner(log)

    def _start_runner(self, log: Path) -> None:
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
            runner.stdout.readline()  # it now has the job's lock, and its place in the queue
        threading.Thread(target=runner.wait, daemon=True).start()

    def state(self) -> State | None:
        state = self._saved()
        locks = map(self.file, ("submitting", "lock"))  # in the order in which they are taken
        if not state or not state.is_active or any(map(is_locked, locks)):
            return state
        last = self._saved()  # a runner saves its last state, and then ends
        return replace(state, status="killed") if last == state else last

    def _saved(self) -> State | None:
        return State(**read_mapping(file)) if (file := self.file("state.json")).exists() else None

    def save(self, state: State) -> None:
        atomic.write(self.file("state.json"), json.dumps(asdict(state), indent=2))

    def settings(self) -> dict[str, Any]:
        return read_mapping(self.file("settings.yaml"))

    def words(self, processes: int) -> list[str]:
        """Returns the arguments of Python that run the command."""
        return ["-m", *command_words(self.command, self.settings(), processes, self.file("settings.yaml"))]

    def ask(self, wish: Wish) -> None:
        self.file(wish).touch()

    def wish(self) -> Wish | None:
        return next((wish for wish in get_args(Wish) if self.file(wish).exists()), None)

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
