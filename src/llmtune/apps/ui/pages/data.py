"""Shows a data set as a model will see it."""

import asyncio
from collections.abc import Callable
from typing import Any

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui import charts
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.guard import UPLOAD_BYTES
from llmtune.apps.ui.pages import findings
from llmtune.apps.ui.pages.choices import FIRST_MODEL, models_in
from llmtune.apps.ui.settings import Option, Settings, options_of, training_options
from llmtune.apps.ui.widgets import (
    Region,
    box,
    button,
    card,
    empty,
    file_button,
    heading,
    notice,
    notices,
    reporting,
    table,
    text,
    tiles,
    waiting,
)
from llmtune.apps.ui.workers import Worker
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.text import counted
from llmtune.errors import UsageError
from llmtune.result import Sample
from llmtune.stages.options import GROUPS
from llmtune.stages.registry import BUILT_IN, DEFAULT_STAGE, STAGE_FOR

_PURPOSES = {
    STAGE_FOR["chats"]: "Chats",
    STAGE_FOR["preferences"]: "Preferences",
    STAGE_FOR["ratings"]: "Thumbs up and down",
    STAGE_FOR["prompts"]: "Prompts",
    STAGE_FOR["documents"]: "Documents",
}
_SHOWN_AS = {name: STAGE_FOR[stage.reads] for name, stage in BUILT_IN.items()}
_COLUMNS = {
    STAGE_FOR["chats"]: ("prompt", "response", "context", "system", "history", "images"),
    STAGE_FOR["preferences"]: ("prompt", "chosen", "rejected", "system", "images"),
    STAGE_FOR["ratings"]: ("prompt", "response", "label", "system", "images"),
    STAGE_FOR["prompts"]: ("prompt", "context", "system", "images"),
    STAGE_FOR["documents"]: ("text",),
}
_OF_THE_FILE = {f"{name}_column" for names in _COLUMNS.values() for name in names} | {"encoding"}
_OF_IMAGES = {
    "image_max_pixels": "Most pixels",
    "processor_kwargs": "Processor settings",
    "fetch_image_urls": "Download URLs",
}
_DATA_SETTINGS = {"dataset", "model_name_or_path", "cutoff_len", "template", *_OF_IMAGES, *_OF_THE_FILE}
_FIRST_RECORDS = 1000  # are shown while a long file is still being read
_OPTIONS = options_of(*GROUPS)


class DataPage:
    """It edits the data's part of the form for a new run."""

    def __init__(self, workspace: Workspace, _: QueryParams) -> None:
        self._workspace, draft = workspace, workspace.draft()
        values = {name: draft[name] for name in draft if name in _DATA_SETTINGS}
        values = {"model_name_or_path": FIRST_MODEL} | values
        self._form, self._workers = Form(values, self._on_change), list[Worker]()
        self._stage: str | None = _SHOWN_AS.get(draft.get("stage", ""))
        self._checked: Worker | None = None
        self._format: str | None = None
        self._has_bad_records = False
        with heading("Data", "See your records as the model will, before any time goes into training."):
            self._go_on = button("Train on this", self._train, "arrow_forward", "primary")
        with box("columns"):
            with box("stack"):
                self._source, self._mapping = Region(), Region()
            with box("stack"):
                self._problem = Region()
                self._counts = Region()
                self._examples = Region()
                self._records = Region()
        self._source.show(self._draw_source, workspace.contents().data)
        ui.context.client.on_delete(self._close_workers)
        ui.timer(0, reporting(self._inspect), once=True)

    def _draw_source(self, files: list[str]) -> None:
        with card("File"):
            self._form.field(
                _OPTIONS["dataset"], "Data", files, "A file in this folder, or any path or Hub name."
            )
            with box("actions"):
                file_button("Upload", "upload", self._on_upload, UPLOAD_BYTES)
                button("Add sample data", self._add_samples, "auto_stories")
            text(
                f"JSON, CSV, Excel, Parquet or text, up to {UPLOAD_BYTES / 1e9:g} GB.",
                "faint small",
            )
        with card("Model"):
            hint = "Its tokenizer and chat template make the examples. No weights are loaded."
            self._form.field(_OPTIONS["model_name_or_path"], "Model", models_in(self._workspace), hint)
            self._form.field(_OPTIONS["cutoff_len"], "Cutoff, in tokens", hint="")
            self._form.field(_OPTIONS["template"], "Chat template", hint="By default, the model's own.")
            with (
                ui.expansion("Images", value=not _OF_IMAGES.keys().isdisjoint(self._form.values)).classes(
                    "fold"
                ),
                box("stack"),
            ):
                for name, label in _OF_IMAGES.items():
                    self._form.field(_OPTIONS[name], label)

    def _draw_mapping(self, stage: str, columns: list[str]) -> None:
        with card("Columns", "Name one only if it is not found by itself."):
            purpose = ui.select(_PURPOSES, label="Read as", value=stage).props("outlined dense")
            purpose.on_value_change(reporting(lambda: self._read_as(purpose.value)))
            for role in _COLUMNS[stage]:
                option = Option(f"{role}_column", "", "", "automatic", tuple(columns))
                self._form.field(option, f"{role.capitalize()} column")
            self._form.field(_OPTIONS["encoding"], "Encoding", hint="")
            self._form.show_default("encoding", "utf-8")

    async def _on_change(self, name: str) -> None:
        if name == "dataset":
            self._stage = None
            self._forget(_OF_THE_FILE)
        await self._inspect()

    async def _read_as(self, stage: str) -> None:
        self._stage = stage
        self._forget(_OF_THE_FILE - {"encoding", *(f"{name}_column" for name in _COLUMNS[stage])})
        await self._inspect()

    def _forget(self, names: set[str]) -> None:
        self._mapping.show()
        for name in names:
            self._form.values.pop(name, None)

    async def _inspect(self) -> None:
        self._close_workers()
        self._form.show_error()
        self._go_on.enabled = False
        for region in (self._problem, self._examples):
            region.show()
        if "dataset" not in self._form.values:
            self._counts.show(self._draw_welcome)
            self._records.show()
            return
        self._counts.show(waiting, "Reading the data…")
        try:
            await self._peek(first := self._new_worker())
            self._save()
            settings = self._settings() | {"skip_bad_rows": True}
            found = await first.call("check", settings | {"max_samples": _FIRST_RECORDS}, True)
            if is_long := any(report["rows"] >= _FIRST_RECORDS for report in found["data"]):
                await self._show(first, found, is_partial=True)
            worker = self._new_worker() if is_long else first
            await self._show(worker, await worker.call("check", settings, True) if is_long else found)
            self._go_on.enabled = True
        except UsageError as error:
            self._form.show_error(str(error))
            self._counts.show()
            self._problem.show(notice, "error", str(error), "This data cannot be trained on yet")

    async def _peek(self, worker: Worker) -> None:
        self._records.show()
        of_file = {
            name: value for name, value in self._form.values.items() if name in ("dataset", "encoding")
        }
        settings = self._settings() if self._stage else of_file
        try:
            peeked = await worker.call("peek", settings)
        except UsageError:
            self._mapping.show(self._draw_mapping, self._stage or DEFAULT_STAGE, [])  # for its encoding
            raise
        self._format, content = peeked["format"] or (None, "chats")
        self._stage = self._stage or STAGE_FOR[content]
        self._mapping.show(self._draw_mapping, self._stage, peeked["columns"])
        self._records.show(_first_records, peeked["columns"], peeked["rows"])

    async def _show(self, worker: Worker, found: findings.Findings, is_partial: bool = False) -> None:
        self._form.show_default("cutoff_len", str(found["cutoff_len"]))
        self._has_bad_records = any(report["bad"] for report in found["data"])
        warnings = [warning for warning in worker.warnings if "are bad, and were skipped" not in warning]
        self._counts.show(_counts, found, warnings, self._format, is_partial)
        earlier, self._checked = self._checked, worker
        if is_new := not earlier or earlier.is_closed:
            self._examples.show(self._draw_examples)
        elif earlier:
            earlier.close()
        self._number.max, self._total.text = found["examples"], f"of {found['examples']:,}"
        if is_new:
            await self._show_example()

    def _draw_examples(self) -> None:
        def turn(by: int) -> Callable[[], Any]:
            return lambda: self._number.set_value(
                min(max((self._number.value or 1) + by, 1), self._number.max)
            )

        with card():
            with box("spread"):
                with box():
                    text("As the model sees it", tag="h2")
                    with box("faint", "p"):
                        text("The model is trained on the ", tag="span")
                        text("coloured tokens", tag="mark")
                        text(".", tag="span")
                with box("actions pager"):
                    button("Previous example", turn(-1), "chevron_left", "bare", repeats=True)
                    self._number = ui.number(
                        value=1, min=1, precision=0, on_change=reporting(self._show_example)
                    )
                    self._number.props("outlined dense debounce=200 aria-label=Example")
                    self._total = text("", "faint")
                    button("Next example", turn(1), "chevron_right", "bare", repeats=True)
            self._example = Region()

    async def _show_example(self) -> None:
        if self._checked and self._number.value and 1 <= self._number.value <= self._number.max:
            self._example.show(_example, await self._checked.call("example", int(self._number.value) - 1))

    def _draw_welcome(self) -> None:
        with empty(
            "table_rows", "Choose a file", "Pick one from this folder, upload one, or try the sample data."
        ):
            button("Try the sample data", self._add_samples, "auto_stories", "primary")

    async def _add_samples(self) -> None:
        await self._choose(next(name for name in self._workspace.add_samples() if "chats" in name))

    async def _on_upload(self, file: ui.upload.FileUpload) -> None:
        name = self._workspace.upload_name(file.name)
        await file.save(self._workspace.inside(name))
        self._workspace.forget()
        await self._choose(name)

    async def _choose(self, name: str) -> None:
        self._source.show(self._draw_source, (await asyncio.to_thread(self._workspace.contents)).data)
        if inspecting := self._form.set("dataset", name):
            await inspecting

    def _settings(self) -> Settings:
        applying = training_options(stage := self._stage or DEFAULT_STAGE, "lora")
        return {"stage": stage} | {
            name: value for name, value in self._form.values.items() if name in applying
        }

    def _save(self, **further: Any) -> None:
        """Keeps the rest of the form for a new run, unless that is for another kind of data."""
        draft, settings = self._workspace.draft(), self._settings()
        if _SHOWN_AS.get(draft.get("stage", "")) == self._stage:
            others = {name: value for name, value in draft.items() if name not in _DATA_SETTINGS}
            settings = settings | others
        self._workspace.save_draft(settings | further)

    def _train(self) -> None:
        self._save(**{"skip_bad_rows": True} if self._has_bad_records else {})
        ui.navigate.to("/new")

    def _new_worker(self) -> Worker:
        self._workers.append(worker := Worker())
        return worker

    def _close_workers(self) -> None:
        while self._workers:
            self._workers.pop().close()


def _counts(found: findings.Findings, warnings: list[str], name: str | None, is_partial: bool) -> None:
    def total(key: str) -> str:
        return f"{sum(report[key] for report in found['data']):,}"

    with card():
        with box("spread"):
            with box():
                text(name or "Records", tag="h2")
                used = dict.fromkeys(column for report in found["data"] for column in report["columns"])
                text(f"It is read from {', '.join(used)}.", "faint", "p")
            if is_partial:
                waiting(f"These are the first {_FIRST_RECORDS:,} records. Reading the rest…")
        counts = {"Records": total("rows"), "Dropped": total("dropped"), "Cut": total("cut")}
        counts |= {"Repeats": f"{found['duplicates']:,}", "Tokens": f"{found['tokens']:,}"}
        tiles([*counts.items(), ("Longest", f"{max(report['longest'] for report in found['data']):,}")])
        charts.lengths(found["lengths"], found["cutoff_len"])
    notices("warning", warnings)
    for report in (report for report in found["data"] if report["bad"]):
        count = len(report["bad_rows"])
        listed = "" if count == report["bad"] else f" These are the first {count:,}."
        with card(
            counted(report["bad"], "bad record"),
            f"Mend them, or a run from here leaves them out.{listed}",
            "bad",
        ):
            text("\n".join(report["bad_rows"]), "sample limited").props("tabindex=0")


def _example(samples: list[Sample]) -> None:
    for number, sample in enumerate(samples, 1):
        findings.sample(
            sample, f"Record {sample.record + 1:,}{f', sequence {number}' if len(samples) > 1 else ''}: "
        )


def _first_records(columns: list[str], rows: list[list[str]]) -> None:
    with card("First records", "As they are in the file."):
        table(columns, rows, "records")
