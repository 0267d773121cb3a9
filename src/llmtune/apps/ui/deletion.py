"""Says what deleting a run would cost, and deletes it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from llmtune.apps.ui.jobs import FOLDER, Job
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import Settings, as_text
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.file_names import KEPT_BASE
from llmtune.errors import UsageError
from llmtune.runs.store import files, parents, removal

_INPUTS = (*parents.MODEL_FLAGS, "ptuning_checkpoint", "resume_from_checkpoint", "compare")
_MOST_NAMED = 10


class Deletion:
    """Making one refuses a run that must stay, so that nobody is asked in vain."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self._path = path = workspace.inside(name)
        self._models = {path, path / KEPT_BASE, *files.checkpoint_folders(path)}
        self._refuse_if_needed()
        # A run's own list lacks some readers, but has those outside the app's folder.
        self.dependents = sorted({*(run.path for run in self._readers()), *parents.children(path)})
        self.spared = removal.foreign(path, [*removal.owned(path), path / FOLDER])

    def consequences(self) -> str:
        lines = [f"This removes the weights, checkpoints, logs and chats in {self._path} for good."]
        if self.dependents:
            lines.append(
                f"These runs depend on it: {_listed(self.dependents, self._workspace.root)}. "
                "They keep what they have trained, but cannot be repeated without it."
            )
        if self.spared:
            rest = len(self.spared) - _MOST_NAMED
            names = _listed(self.spared[:_MOST_NAMED], self._path) + (
                f" and {rest:,} more" if rest > 0 else ""
            )
            lines.append(f"These files are not the run's, and stay: {names}.")
        return "\n\n".join(lines)

    def carry_out(self) -> None:
        self._refuse_if_needed()  # a job may have started since the question
        for folder in self._path.glob(FOLDER):
            shutil.rmtree(folder)
        removal.delete(self._path)
        self._workspace.forget()

    def _refuse_if_needed(self) -> None:
        run, name = self._workspace.run(self._name), self._name
        if run.path == self._workspace.root:
            raise UsageError(f"{name} is the app's folder, and so is not deleted.")
        if run.is_active or run.has_other_job:
            raise UsageError(f"{name} is in use. Stop what is running first.")
        self._workspace.forget()
        for reader in (readers := self._readers()):
            if reader.status in ("queued", "starting"):  # one that trains has its own links to what it reads
                raise UsageError(f"{reader.name} needs {name} to start. Stop it, or wait until it trains.")
        for other in self._workspace.runs():
            if other.status != "unreadable" and self._is_evaluating(Job(other.path, "eval")):
                raise UsageError(f"{name} is being evaluated beside {other.name}. Stop that first.")
        parents.refuse_to_orphan(run.path, [reader.path for reader in readers])

    def _readers(self) -> list[Run]:
        others = (run for run in self._workspace.runs() if run.path != self._path)
        return [
            run for run in others if any(map(self._reads, (run.summary.settings, run.submitted_settings())))
        ]

    def _is_evaluating(self, job: Job) -> bool:
        return bool((state := job.state()) and state.is_active and self._reads(job.settings()))

    def _reads(self, settings: Settings) -> bool:
        names = (name.strip() for flag in _INPUTS for name in as_text(settings.get(flag)).split(","))
        return any((self._workspace.root / name).resolve() in self._models for name in names if name)


def _listed(paths: Sequence[Path], folder: Path) -> str:
    return ", ".join(str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths)
