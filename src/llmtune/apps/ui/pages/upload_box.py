"""Lets a form's user upload, replace and remove files."""

import asyncio
import functools
from pathlib import Path

from nicegui import ui

from llmtune.apps.ui import uploads
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.guard import UPLOAD_BYTES
from llmtune.apps.ui.widgets import Region, box, button, choose, confirm, file_button, received, text
from llmtune.apps.ui.workspace import DATASET_INFO, Workspace

_MOST_LISTED = 100


class UploadBox:
    """Data goes into the form. A reward file does not, because a form's check runs the code that it names."""

    def __init__(self, workspace: Workspace, form: Form) -> None:
        self._workspace, self._form = workspace, form
        with box("actions") as self.actions:
            self.draw_button("Upload", "dataset")
        text(
            f"JSON, CSV, Excel, Parquet or text of up to {UPLOAD_BYTES / 1e9:g} GB, a dataset_info.json, "
            "or a reward file in Python. To replace a file, upload one of the same name.",
            "faint small",
        )
        with ui.expansion("Uploaded files").classes("fold") as self._fold:
            self._files = Region("stack tight")
        self._list()

    def draw_button(self, label: str, option: str) -> None:
        file_button(label, "upload", functools.partial(self._upload, option), UPLOAD_BYTES)

    def _list(self) -> None:
        names = uploads.listed(self._workspace)
        self._fold.visible = bool(names)
        self._files.show(self._draw_files, names)

    def _draw_files(self, names: list[str]) -> None:
        for name in names[:_MOST_LISTED]:
            with box("spread file"):
                text(name, "grow lines")
                button(f"Remove {name}", functools.partial(self._remove, name), "delete_outline", "bare")
        if names[_MOST_LISTED:]:
            text(f"There are {len(names) - _MOST_LISTED:,} more.", "faint")

    async def _upload(self, option: str, file: ui.upload.FileUpload) -> None:
        name = uploads.name_for(file.name)
        unused = self._workspace.unused(name)  # the disk decides, since some ignore the case of a name
        if unused != name and not (self._workspace.root / name).is_dir():  # `keep` refuses a folder
            actions = (
                {"Replace": "danger"} if name == DATASET_INFO else {"Keep both": "plain", "Replace": "danger"}
            )
            if not (answer := await choose(f"Replace {name}?", self._loss(name), actions)):
                return
            name = name if answer == "Replace" else unused
        async with received(file, self._workspace.inside(Path(name).parent)) as path:
            await asyncio.to_thread(uploads.keep, self._workspace, path, name)
        if name == DATASET_INFO:
            ui.notify(f"The data sets in {name} are now among the choices of data.")
        elif uploads.is_code(name):
            ui.notify(f"{name} is now among the choices of reward and metric. Choosing it runs its code.")
        else:
            self._form.set(option, name)
        self._show_change()

    async def _remove(self, name: str) -> None:
        if await confirm(f"Remove {name}?", self._loss(name), "Remove the file"):
            uploads.remove(self._workspace, name)
            for option in [option for option, value in self._form.values.items() if value == name]:
                self._form.set(option, "")
            self._show_change()

    def _loss(self, name: str) -> str:
        loss = "The file that is there now is deleted, and that cannot be undone."
        if runs := uploads.readers(self._workspace, name):
            loss += f" These unfinished runs read it, and may not resume without it: {', '.join(runs)}."
        return loss

    def _show_change(self) -> None:
        self._list()
        self._form.suggest_anew()
        self._form.refresh()
