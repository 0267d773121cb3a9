"""Sets up a run, and checks it after each change."""

import functools
import re
from pathlib import Path

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui import job_view
from llmtune.apps.ui.drafts import read_recipe
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.jobs import Job
from llmtune.apps.ui.pages import findings
from llmtune.apps.ui.pages.checking import COLUMNS, Checker, kind_of
from llmtune.apps.ui.pages.choices import FIRST_MODEL, models_in
from llmtune.apps.ui.pages.run_fields import FIRST, RunFields
from llmtune.apps.ui.pages.upload_box import UploadBox
from llmtune.apps.ui.readers import Readers
from llmtune.apps.ui.run_state import is_run_or_job, read_run
from llmtune.apps.ui.settings import Option, Settings, as_command, as_text, as_yaml, options_of
from llmtune.apps.ui.widgets import (
    Region,
    address,
    box,
    button,
    card,
    code,
    confirm,
    file_button,
    heading,
    link,
    notice,
    notices,
    received,
    reporting,
    table,
    text,
    tiles,
    waiting,
)
from llmtune.apps.ui.workspace import RUNS, Workspace
from llmtune.core.config.values import convert
from llmtune.errors import UsageError
from llmtune.runs import devices
from llmtune.runs.store import parents
from llmtune.stages.options import GROUPS
from llmtune.stages.registry import BUILT_IN, DEFAULT_STAGE, STAGE_FOR

_SETTINGS_BYTES, _MOST_PROCESSES = 1_000_000, 1024
_BLANK = {"stage": DEFAULT_STAGE, "model_name_or_path": FIRST_MODEL}
_HARDWARE = ("gpus", "num_processes")


class NewRunPage:
    def __init__(self, workspace: Workspace, _: QueryParams) -> None:
        self._workspace, self._gpus, self._draft = workspace, devices.gpus(), workspace.draft()
        self._most_processes = len(self._gpus) or _MOST_PROCESSES
        self._form = Form(_BLANK | self._draft.read(), self._check, self._draft.update)
        with heading(
            "New run", "Anything that you leave empty keeps its default. The form is saved as you go."
        ):
            if (previous := self._draft.previous).changed:
                button("Previous form", lambda: self._replace(previous.read()), "undo")
            file_button("Load YAML", "upload_file", self._on_yaml, _SETTINGS_BYTES)
            button("Reset", lambda: self._replace({}), "restart_alt")
        with box("columns wide-first"):
            left = box("stack")
            with box("stack sticky"):
                self._draw_start()
                self._command = Region()
            with left:
                self._draw_basics()
                self._fields = RunFields(workspace, self._form)
        self._show_settings()

    def _draw_basics(self) -> None:
        options, form, workspace = options_of(*GROUPS), self._form, self._workspace
        with card("Stage"):
            names = dict.fromkeys([*STAGE_FOR.values(), *BUILT_IN])  # the commonest come first
            labels = {name: f"{name}\n{BUILT_IN[name].purpose}" for name in names}
            chosen = str(form.values["stage"])
            stage = ui.radio(labels, value=chosen if chosen in labels else None).classes("stages")
            stage.props("dense aria-label=Stage").on_value_change(
                reporting(lambda: form.set("stage", stage.value))
            )
            form.labels["stage"] = "Stage"
        with card("Model and data"):
            form.field(options["model_name_or_path"], "Model", lambda: models_in(workspace))
            form.field(options["dataset"], "Data", workspace.data_names)
            UploadBox(workspace, form)
            self._checker.draw_pickers()
            form.field(options["output_dir"], "Save as", hint="A folder inside the app's folder.")

    def _draw_start(self) -> None:
        # The button is above the verdict, which would move it from under the mouse as a check ends.
        with card(), box("spread"):
            label = "GPUs" if self._gpus else "Processes"
            self._form.field(Option("num_processes", "", "", "1"), label).classes("short")
            self._start = button("Start", self._submit, "play_arrow", "primary")
        with card("Before you start"):
            self._checker = Checker(self._form, "This run would not start")
            self._verdict = Region()
            self._form.field(Option("gpus", "", "", "8xH100 or 2x48GB"), "Estimate for other GPUs")

    def _settings(self) -> Settings:
        values = {name: value for name, value in self._form.values.items() if name not in _HARDWARE}
        data = Path(as_text(values.get("dataset")).partition(",")[0]).name.partition(".")[0]
        name = self._workspace.unused(
            f"{RUNS}/" + re.sub(r"[^\w-]+", "-", f"{values.get('stage', DEFAULT_STAGE)}-{data}").strip("-")
        )
        self._form.show_default("output_dir", name)
        settings = {"output_dir": name} | values
        return {name: settings[name] for name in dict.fromkeys([*FIRST, *settings]) if name in settings}

    def _show_settings(self) -> None:
        self._fields.show([*COLUMNS[kind_of(self._form.values)], *_HARDWARE, *self._checker.review.left_out])
        self._command.show(_equivalents, self._checker.applying(self._settings()), self._count())

    async def _check(self, changed: str) -> None:
        self._show_settings()
        if has_data := "dataset" in self._form.values:
            self._verdict.show(waiting, "Checking the settings and the data…")
        else:
            self._verdict.show(self._draw_emptying, set(), has_data)
        await self._checker.begin(changed, kind_of(self._form.values))
        if self._form.values == _BLANK:  # a check would download a model that was not asked for
            return
        settings, errors, loss = self._settings(), [], ""
        try:
            loss = self._loss(self._output_path(settings))
        except UsageError as error:
            errors.append(str(error))
            del settings["output_dir"]
        if as_text(self._form.values.get("num_processes", 1)) != str(self._count()):
            errors.append(f"--num_processes must be a whole number from 1 to {self._most_processes}.")
        found = await self._checker.check("review_run", settings | self._hardware(), errors)
        self._checker.close()
        self._show_settings()
        if found is None:
            marked = {*self._form.marked()} & (settings.keys() - {*FIRST})
            self._verdict.show(self._draw_emptying, marked, has_data)
            return
        for name in ("learning_rate", "num_train_epochs"):
            self._form.show_default(name, "" if name in settings else f"{found[name]:g}")
        warnings = [*filter(None, [loss]), *map(self._form.reword, self._checker.worker.warnings)]
        self._verdict.show(_ready, found, warnings)

    def _draw_emptying(self, marked: set[str], has_data: bool) -> None:
        def empty() -> None:
            self._form.forget(marked)
            self._form.refresh()

        if marked:
            with box("actions"):
                button("Empty the marked settings", empty, "backspace")
        if not has_data:
            _no_data()

    def _output_path(self, settings: Settings) -> Path:
        name = as_text(settings["output_dir"])
        run = read_run(path := self._workspace.output_folder("output_dir", name, is_run_or_job), name)
        if run and run.is_active:
            raise UsageError(f"--output_dir {name} is taken by a run that is under way. Choose another.")
        if run and run.status == "finished" and not self._overwrites():
            raise UsageError(
                f"--output_dir {name} holds a finished run. Choose another, or set --overwrite_output_dir."
            )
        if run and self._overwrites():
            try:
                Readers(self._workspace, name).refuse_if_needed()
            except UsageError as error:
                raise UsageError(f"--output_dir cannot be replaced yet. {error}") from None
        return path

    def _overwrites(self) -> bool:
        return convert("overwrite_output_dir", self._form.values.get("overwrite_output_dir", False), bool)

    def _loss(self, path: Path) -> str:
        """Says what a start would destroy, if anything."""
        run = read_run(path, path.relative_to(self._workspace.root).as_posix())
        if not (run and self._overwrites() and (run.has_model or run.checkpoints())):
            return ""
        loss = f"With --overwrite_output_dir, this replaces the {run.status} run {run.name} and its weights."
        children = ", ".join(child.name for child in parents.children(path))
        return f"{loss} These runs began from it: {children}." if children else loss

    def _count(self) -> int:
        count = self._form.values.get("num_processes")
        return count if type(count) is int and 1 <= count <= self._most_processes else 1

    def _hardware(self) -> Settings:
        """The other GPUs are only asked about. A run starts on this machine."""
        gpus = as_text(self._form.values.get("gpus"))
        return {"gpus": gpus} if gpus else {"num_processes": self._count()}

    async def _submit(self) -> None:
        if not await self._checker.passes():
            return
        settings, root = self._checker.applying(self._settings()), self._workspace.root
        try:
            path = self._output_path(settings)
        except UsageError:  # another run has taken it since the check
            self._form.refresh()
            return
        name = path.relative_to(root).as_posix()
        if (loss := self._loss(path)) and not await confirm(f"Replace {name}?", loss, "Replace the run"):
            return
        self._output_path(settings)  # a job may have started since the question
        await job_view.start(
            self._workspace, functools.partial(Job(path, "train").submit, settings, root, self._count())
        )
        self._start.disable()  # the next page takes a moment
        self._form.forget(["output_dir"])
        ui.navigate.to(address("/run", name=name))

    async def _on_yaml(self, file: ui.upload.FileUpload) -> None:
        async with received(file, self._draft.file.parent) as path:
            self._replace(read_recipe(path))

    def _replace(self, settings: Settings) -> None:
        self._draft.replace(settings)
        ui.navigate.to("/new")


def _no_data() -> None:
    text("Choose the data, and the run is checked here.", "faint", "p")
    link("Look at the data first", "/data")


def _ready(found: findings.Findings, warnings: list[str]) -> None:
    notices("warning", warnings)
    if found["memory"]["fits"] and not warnings:
        notice("good", "The settings and the data are in order.")
    tiles((name.capitalize(), f"{found[name]:,}") for name in ("examples", "tokens", "steps"))
    findings.memory(found)
    with ui.expansion("What llmtune has chosen").classes("fold"):
        table([], found["summary"].items(), "flags")


def _equivalents(settings: Settings, processes: int) -> None:
    with card("The same in a terminal", "Run it from the app's folder."):
        code(as_command("train", settings, processes), "the command")
        with ui.expansion("As YAML").classes("fold"):
            code(as_yaml(settings), "the YAML")
