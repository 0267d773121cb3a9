"""Finds the runs and jobs that read a run's weights, before those are deleted or replaced."""

from llmtune.apps.ui.jobs import Job
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import Settings, as_text
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.file_names import KEPT_BASE
from llmtune.errors import UsageError
from llmtune.runs.store import files, parents

_INPUTS = (*parents.MODEL_FLAGS, "ptuning_checkpoint", "resume_from_checkpoint", "compare")


class Readers:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self._path = path = workspace.inside(name)
        self._models = {path, path / KEPT_BASE, *files.checkpoint_folders(path)}

    def refuse_if_needed(self) -> None:
        run, name = self._workspace.run(self._name), self._name
        if run.is_active or run.has_other_job:
            raise UsageError(f"{name} is in use. Stop what is running first.")
        self._workspace.forget()
        for reader in (readers := self.runs()):
            if reader.status in ("queued", "starting"):  # one that trains has its own links to what it reads
                raise UsageError(f"{reader.name} needs {name} to start. Stop it, or wait until it trains.")
        for other in self._workspace.runs():
            if other.status != "unreadable" and self._is_evaluating(Job(other.path, "eval")):
                raise UsageError(f"{name} is being evaluated beside {other.name}. Stop that first.")
        parents.refuse_to_orphan(run.path, [reader.path for reader in readers])

    def runs(self) -> list[Run]:
        others = (run for run in self._workspace.runs() if run.path != self._path)
        return [
            run for run in others if any(map(self._reads, (run.summary.settings, run.submitted_settings())))
        ]

    def _is_evaluating(self, job: Job) -> bool:
        return bool((state := job.state()) and state.is_active and self._reads(job.settings()))

    def _reads(self, settings: Settings) -> bool:
        names = (name.strip() for flag in _INPUTS for name in as_text(settings.get(flag)).split(","))
        return any((self._workspace.root / name).resolve() in self._models for name in names if name)
