"""Shows a data set as a model will see it."""

from collections.abc import Callable
from typing import Any

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui import charts
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.pages import findings
from llmtune.apps.ui.pages.checking import ALL_COLUMNS, COLUMNS, Checker, kind_of
from llmtune.apps.ui.pages.choices import FIRST_MODEL, models_in
from llmtune.apps.ui.pages.upload_box import UploadBox
from llmtune.apps.ui.settings import Settings, options_of
from llmtune.apps.ui.widgets import (
    Region,
    box,
    button,
    card,
    empty,
    heading,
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
from llmtune.result import Sample
from llmtune.stages.options import GROUPS
from llmtune.stages.registry import STAGE_FOR

_PURPOSES = {
    "chats": "Chats",
    "preferences": "Preferences",
    "ratings": "Thumbs up and down",
    "prompts": "Prompts",
    "documents": "Documents",
}
# A stage that reads the first kind of data also takes the others.
_ALSO_TAKES = {"prompts": ("chats",), "ratings": ("preferences",)}
_OF_IMAGES = {
    "image_max_pixels": "Most pixels",
    "processor_kwargs": "Processor settings",
    "fetch_image_urls": "Download URLs",
}
_DATA_SETTINGS = {
    *("dataset", "eval_dataset", "dataset_dir", "encoding", "deduplicate"),
    *("model_name_or_path", "trust_remote_code", "cutoff_len", "template"),
    *("prompt_jinja", "response_jinja", *_OF_IMAGES, *ALL_COLUMNS),
}
_BLANK = {"model_name_or_path": FIRST_MODEL}
_FIRST_RECORDS = 1000  # are shown while a long file is still being read
_OPTIONS = options_of(*GROUPS)
_FURTHER = _OPTIONS.keys() - {"stage", "skip_bad_rows", *ALL_COLUMNS}


class DataPage:
    """It has a form of its own. Only Train on this changes the one for a new run."""

    def __init__(self, workspace: Workspace, _: QueryParams) -> None:
        self._workspace, self._draft = workspace, workspace.draft("data")
        of_the_run = workspace.draft().read()
        self._kind_of_the_run = kind_of(of_the_run)
        self._follow({name: of_the_run[name] for name in of_the_run if name in _DATA_SETTINGS})
        self._form = Form(_BLANK | self._draft.read(), self._inspect, self._draft.update)
        self._form.labels["stage"] = "Read as"
        self._checked: Worker | None = None
        with heading("Data", "See your records as the model will, before any time goes into training."):
            if self._draft.previous.changed:
                button("Previous form", self._bring_back, "undo")
            button("Train on this", self._train, "arrow_forward", "primary")
        with box("columns"):
            upload_box = self._draw_source()
            with box("stack tall"):
                self._checker = Checker(self._form, "This data cannot be trained on yet")
                self._draw_mapping()
                self._counts, self._examples, self._records = Region(), Region(), Region()
            with box("stack"):
                self._draw_settings(upload_box)

    def _follow(self, of_the_run: Settings) -> None:
        """Takes a new run's data settings, if they have changed since they were last taken."""
        taken = self._workspace.draft("data-taken")
        if "dataset" in of_the_run:
            of_the_run = of_the_run | {"kind": self._kind_of_the_run}
        if of_the_run == (before := taken.read()):
            return
        if "dataset" in of_the_run:
            self._draft.replace(of_the_run)
        else:
            changed = {
                name: value for name, value in of_the_run.items() if value != (_BLANK | before).get(name)
            }
            self._draft.save(self._draft.read() | changed)
        taken.save(of_the_run)

    def _bring_back(self) -> None:
        self._draft.replace(self._draft.previous.read())
        ui.navigate.to("/data")

    def _draw_source(self) -> UploadBox:
        form, workspace = self._form, self._workspace
        with card("File"):
            hint = "A file in this folder, or any path or Hub name."
            form.field(_OPTIONS["dataset"], "Data", workspace.data_names, hint)
            with (upload_box := UploadBox(workspace, form)).actions:
                button("Add sample data", self._add_samples, "auto_stories")
            form.field(_OPTIONS["encoding"], "Encoding", hint="")
            form.show_default("encoding", "utf-8")
        return upload_box

    def _draw_settings(self, upload_box: UploadBox) -> None:
        form, workspace = self._form, self._workspace
        with card("Duplicates and leaks"):
            hint = "Its records are looked for in the training data."
            form.field(_OPTIONS["eval_dataset"], "Test data", workspace.data_names, hint)
            with box("actions"):
                upload_box.draw_button("Upload test data", "eval_dataset")
            form.field(_OPTIONS["deduplicate"], "Deduplicate")
        with card("Model"):
            hint = "Its tokenizer and chat template make the examples. No weights are loaded."
            form.field(_OPTIONS["model_name_or_path"], "Model", lambda: models_in(workspace), hint)
            form.field(_OPTIONS["cutoff_len"], "Cutoff, in tokens", hint="")
            form.field(_OPTIONS["template"], "Chat template", hint="By default, the model's own.")
            has_images = not _OF_IMAGES.keys().isdisjoint(form.values)
            with ui.expansion("Images", value=has_images).classes("fold"), box("stack"):
                for name, label in _OF_IMAGES.items():
                    form.field(_OPTIONS[name], label)
            form.further_fields({name: _OPTIONS[name] for name in _FURTHER})

    def _draw_mapping(self) -> None:
        def choose() -> None:
            if self._purpose.value != self._checker.kind:
                self._form.set("kind", self._purpose.value)

        with card() as self._mapping:
            with box("spread"):
                with box():
                    text("Columns", tag="h2")
                    text("Name one only if it is not found by itself.", "faint", "p")
                self._purpose = ui.select(_PURPOSES, label="Read as", on_change=reporting(choose))
                self._purpose.props("outlined dense").classes("purpose")
            self._checker.draw_pickers(is_folded=False)
        self._mapping.visible = False

    async def _inspect(self, changed: str) -> None:
        form, checker = self._form, self._checker
        if changed == "dataset":
            form.forget(["kind"])
        if has_data := "dataset" in form.values:
            self._counts.show(waiting, "Reading the data…")
        else:
            self._counts.show(self._draw_welcome)
            self._mapping.visible = False
        for region in (self._examples, self._records):
            region.show()
        await checker.begin(changed, form.values.get("kind"))
        if not has_data:
            return
        checker.read_as(form.values.get("kind") or self._guess())
        if checker.peeked.columns:  # or the guess would change with each column that is chosen
            form.values["kind"] = checker.kind
            self._draft.update(form.values, "kind")
        if changed in ("dataset", "kind"):
            form.forget(ALL_COLUMNS - {*COLUMNS[checker.kind]})
        self._purpose.value, self._mapping.visible = checker.kind, True
        self._records.show(_first_records, checker.peeked.columns, checker.peeked.rows)

        settings = self._settings() | {"stage": STAGE_FOR[checker.kind], "skip_bad_rows": True}
        found = await checker.check("review_data", settings | {"max_samples": _FIRST_RECORDS})
        if found and any(report["rows"] >= _FIRST_RECORDS for report in found["data"]):
            await self._show(found, is_partial=True)
            checker.add_worker()  # the first goes on showing examples
            found = await checker.check("review_data", settings)
        if found:
            await self._show(found)
        else:
            self._counts.show()

    def _guess(self) -> str:
        """Prefers what the form for a new run is set up for, if the data can serve that."""
        wanted, found = self._kind_of_the_run, self._checker.peeked.kind
        return wanted if not found or found in _ALSO_TAKES.get(wanted, ()) else found

    async def _show(self, found: findings.Findings, is_partial: bool = False) -> None:
        form, worker = self._form, self._checker.worker
        form.show_default("cutoff_len", str(found["cutoff_len"]))
        warnings = [form.reword(line) for line in worker.warnings if "are bad, and were skipped" not in line]
        self._counts.show(_counts, found, warnings, self._checker.peeked.format, is_partial, form.reword)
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

    def _add_samples(self) -> None:
        self._form.set("dataset", next(name for name in self._workspace.add_samples() if "chats" in name))
        self._form.suggest_anew()

    def _settings(self) -> Settings:
        return {name: value for name, value in self._form.values.items() if name != "kind"}

    async def _train(self) -> None:
        """Keeps the rest of the form for a new run, and also its stage if that reads such data."""
        if not await self._checker.passes():
            return
        draft, kind = self._workspace.draft(), self._checker.kind
        settings = {name: value for name, value in draft.read().items() if name not in _DATA_SETTINGS}
        if kind_of(settings) != kind:
            settings["stage"] = STAGE_FOR[kind]
        if any(report["bad"] for report in self._checker.review.findings["data"]):
            settings["skip_bad_rows"] = True
        draft.replace(settings | self._settings())
        ui.navigate.to("/new")


def _counts(
    found: findings.Findings,
    warnings: list[str],
    name: str,
    is_partial: bool,
    reword: Callable[[str], str],
) -> None:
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
        counts["Duplicates"] = f"{found['duplicate_records'][0]:,}"
        counts |= {"Leaks": f"{found['leaks'][0]:,}"} if found["overlap"] else {}
        counts["Tokens"] = f"{found['tokens']:,}"
        tiles([*counts.items(), ("Longest", f"{max(report['longest'] for report in found['data']):,}")])
        charts.lengths(found["lengths"], found["cutoff_len"])
    notices("warning", warnings)
    drops = reword(f"--deduplicate {'has dropped' if found['deduplicate'] else 'would drop'}")
    leaks = f"A leak makes a model look better than it is. {drops} the training records."
    findings.matches("leak", leaks, *found["leaks"])
    findings.matches("duplicate", f"{drops} the later records.", *found["duplicate_records"])
    for report in (report for report in found["data"] if report["bad"]):
        count = len(report["bad_rows"])
        listed = "" if count == report["bad"] else f" These are the first {count:,}."
        with card(
            counted(report["bad"], "bad record"),
            f"Mend them, or a run from here leaves them out.{listed}",
            "bad",
        ):
            text(reword("\n".join(report["bad_rows"])), "sample limited").props("tabindex=0")


def _example(samples: list[Sample]) -> None:
    for number, sample in enumerate(samples, 1):
        findings.sample(
            sample, f"Record {sample.record + 1:,}{f', sequence {number}' if len(samples) > 1 else ''}: "
        )


def _first_records(columns: list[str], rows: list[list[str]]) -> None:
    with card("First records", "As they are in the file."):
        table(columns, rows, "records")
