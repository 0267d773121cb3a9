"""Says what deleting a run would cost, and deletes it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from llmtune.apps.ui.jobs import FOLDER
from llmtune.apps.ui.readers import Readers
from llmtune.apps.ui.workspace import Workspace
from llmtune.errors import UsageError
from llmtune.runs.store import parents, removal

_MOST_NAMED = 10


class Deletion:
    """Making one refuses a run that must stay, so that nobody is asked in vain."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._readers = workspace, Readers(workspace, name)
        self._path = path = workspace.inside(name)
        if path == workspace.root:
            raise UsageError(f"{name} is the app's folder, and so is not deleted.")
        self._readers.refuse_if_needed()
        # A run's own list lacks some readers, but has those outside the app's folder.
        self.dependents = sorted({*(run.path for run in self._readers.runs()), *parents.children(path)})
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
        self._readers.refuse_if_needed()  # a job may have started since the question
        for folder in self._path.glob(FOLDER):
            shutil.rmtree(folder)
        removal.delete(self._path)
        self._workspace.forget()


def _listed(paths: Sequence[Path], folder: Path) -> str:
    return ", ".join(str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths)
