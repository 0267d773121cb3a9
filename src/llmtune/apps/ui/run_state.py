"""Says how a run stands, from its own files and its job's. It may have been started in a terminal."""

import json
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmtune.apps.ui.jobs import FOLDER, KILLED, Job, State, file_inside, warnings_in
from llmtune.apps.ui.settings import Settings
from llmtune.commands.runs import summarise
from llmtune.core.config.trainer_flags import examples_per_process
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import EVALUATIONS, MANIFEST, METRICS, RESULTS, WARNINGS
from llmtune.errors import UsageError
from llmtune.result import RunSummary
from llmtune.runs.store import lock, logs
from llmtune.stages.registry import DEFAULT_STAGE

ACTIVE = ("queued", "starting", "training", "stopping")
RESUMABLE = ("stopped", "cancelled", "failed", "killed")
_TELLING = ("eval_reward", "eval_accuracy", "eval_loss", "last_reward", "reward")
_WEIGHTS = ("adapter_config.json", "config.json")  # a run's final save moves these in last


@dataclass(frozen=True)
class Run:
    name: str  # within the app's folder
    summary: RunSummary
    changed: float  # when it was last started, as a Unix time
    state: State | None = None  # of its job, unless a terminal has taken over since
    error: str = ""

    @property
    def gives_scores(self) -> bool:
        return "gives_scores" in self.summary.settings

    @property
    def path(self) -> Path:
        return self.summary.path

    @property
    def status(self) -> str:
        return self.summary.status

    @property
    def job(self) -> Job:
        return Job(self.path, "train")

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def has_other_job(self) -> bool:
        states = (Job(self.path, "eval").state(), Job(self.path, "export").state())
        return any(state and state.is_active for state in states)

    @property
    def has_model(self) -> bool:
        return any((self.path / name).exists() for name in _WEIGHTS)

    @property
    def has_yet_to_replace(self) -> bool:
        """Tells whether its folder still holds the finished run that it was started over."""
        return self.status != "finished" and (self.path / RESULTS).exists()

    @property
    def results(self) -> dict[str, float]:
        """Returns the results, with the most telling ones first."""
        metrics = self.summary.metrics
        return {name: metrics[name] for name in (*_TELLING, *metrics) if name in metrics}

    def file(self, name: str) -> Path:
        return file_inside(self.path, name)

    def checkpoints(self) -> list[str]:
        """Lists the checkpoints' names, the latest first."""
        names = [path.name for path in self.path.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(names, key=lambda name: -int(name.partition("-")[2]))

    def submitted_settings(self) -> Settings:
        """Returns the settings as they were given in the app, or else as the run has saved them."""
        return self.job.settings() if self.state else dict(self.summary.settings)

    def processes(self) -> int:
        if self.state:
            return self.state.processes
        with suppress(IndexError, KeyError, UsageError):
            identity = read_mapping(self.file(f"{self.checkpoints()[0]}/checkpoint.json"))["identity"]
            return max(identity["step_size"] // examples_per_process(self.summary.settings), 1)
        return 1

    def warnings(self) -> list[str]:
        saved = json.loads(path.read_bytes()) if (path := self.file(WARNINGS)).exists() else []
        return list(dict.fromkeys([*saved, *warnings_in(self.job.log())]))

    def stop(self, saving: bool = True) -> None:
        if self.state and self.state.is_active:
            self.job.ask("stop" if saving else "kill")
        elif process := lock.holder(self.path):
            process.terminate() if saving else process.kill()
        else:
            raise UsageError(f"{self.name} is not running here. Stop it on the machine where it was started.")

    def resume(self, root: Path) -> None:
        now = read_run(self.path, self.name)  # the page may be behind
        if not now or now.status not in RESUMABLE:
            raise UsageError(f"{self.name} is {now.status if now else 'deleted'}, and so is not resumed.")
        settings = self.submitted_settings() | {"output_dir": self.name}
        if "model_name_or_path" not in settings or "dataset" not in settings:
            raise UsageError(f"{self.name} was given objects in memory. Run its program again to resume it.")
        if not now.has_yet_to_replace and (now.has_model or now.checkpoints()):
            settings.pop("overwrite_output_dir", None)  # with it, a change of the data would erase them
            if now.checkpoints() and settings.get("resume_from_checkpoint") is not None:
                settings["resume_from_checkpoint"] = True  # its own latest, and not the one it began from
        self.job.submit(settings, root, self.processes())


def is_run_or_job(path: Path) -> bool:
    return bool(_summary(path)) or (path / FOLDER / "train").exists()


def read_run(path: Path, name: str) -> Run | None:
    try:
        return _read_run(path, name)
    except (ValueError, KeyError, TypeError, OSError) as error:
        return Run(name, _unstarted(path, "unreadable", {}), 0, error=str(error)) if path.exists() else None


def _read_run(path: Path, name: str) -> Run | None:
    job, summary = Job(path, "train"), _summary(path)
    if isinstance(summary, Exception):
        raise summary
    state, logged = job.state(), _stamp(path / METRICS)
    # The run's own files have the last word, if it has gone on without its job.
    if summary and not (state and (state.is_active or _ends_the_story(job, state, summary, logged))):
        killed = state if state and state.status == "killed" else None
        return Run(name, summary, _stamp(path / MANIFEST) / 1e9, killed, _logged_error(summary))
    if not state:
        return None

    summary, status = summary or _unstarted(path, "", job.settings()), str(state.status)
    if state.status == "running":
        status = "starting" if logged < state.submitted else "training"
    if state.is_active and job.wish() in ("stop", "kill"):
        status = "stopping"
    if state.status == "done":
        status = summary.status
    error = job.error(state) if status in ("failed", "killed") else ""
    return Run(name, replace(summary, status=status), state.submitted / 1e9, state, error)


def _ends_the_story(job: Job, state: State, summary: RunSummary, logged: int) -> bool:
    is_over = summary.status == "finished" and state.status != "done" and logged > state.submitted
    return not is_over and summary.status != "training" and logged <= _stamp(job.file("state.json"))


def _unstarted(path: Path, status: str, settings: Settings) -> RunSummary:
    return RunSummary(path, settings.get("stage", DEFAULT_STAGE), status, 0, 0, settings, {}, {})


def _logged_error(summary: RunSummary) -> str:
    if summary.status == "failed":
        return next(logs.read_backwards(summary.path / METRICS)).get("error", "")
    return KILLED if summary.status == "killed" else ""


_summaries: dict[Path, tuple[Sequence[Any], RunSummary | Exception | None]] = {}
_reading = threading.Lock()


def _summary(path: Path) -> RunSummary | Exception | None:
    """Reads a run again only if its files have changed, or it may have been killed since."""
    files = [path / MANIFEST, path / METRICS, path / RESULTS, *(path / EVALUATIONS).glob("*.json")]
    stamps = list(map(_stamp, files))
    with _reading:
        known, found = _summaries.get(path, (None, None))
        was_training = isinstance(found, RunSummary) and found.status == "training"
        if known != stamps or (was_training and not lock.is_held(path)):
            try:
                for file in files:
                    file_inside(path, file)
                found = summarise(path) if stamps[0] and _is_manifest(path) else None
            except (ValueError, KeyError, TypeError, OSError) as error:
                found = error
            _summaries[path] = stamps, found
    return found


def _is_manifest(path: Path) -> bool:
    """A user's own llmtune.yaml has no format version. This spares parsing the file twice."""
    return (path / MANIFEST).read_bytes().startswith(b"format_version:")


def _stamp(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
