"""Exports a run, and shows the verdict of the export's check."""

import functools
import shlex
from collections.abc import Sequence
from pathlib import Path

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui import job_view
from llmtune.apps.ui.drafts import Draft
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.jobs import Job, warnings_in
from llmtune.apps.ui.pages.choices import choose_run, no_model_yet
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import Settings, as_command, options_of
from llmtune.apps.ui.widgets import (
    Region,
    box,
    button,
    card,
    code,
    confirm,
    heading,
    notice,
    notices,
    reporting,
    text,
)
from llmtune.apps.ui.workspace import EXPORTS, Workspace, is_export
from llmtune.core.config.command_options import AgreementOptions, ExportConfig, GgufOptions
from llmtune.core.config.parse import parse_export_settings
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import EXPORT_RECORD
from llmtune.errors import Refusals, UsageError

_OPTIONS = options_of(ExportConfig)
_FORMATS = {
    "transformers": "Merged model\nFor transformers, vLLM and the Hub",
    "gguf": "GGUF\nOne quantized file, for llama.cpp and Ollama",
}
_FIELDS = {
    "transformers": {"export_dtype": "Type of the weights"},
    "gguf": {
        "gguf_type": "Quantization",
        "verify_gguf": "Check the file",
        "llama_cpp_dir": "Folder of llama.cpp",
    },
}


def draw(workspace: Workspace, query: QueryParams) -> None:
    with heading(
        "Export", "An export stands alone. It is reloaded and compared with its run before it is kept."
    ):
        run = choose_run(workspace, "/export", query.get("run"), lambda run: run.has_model)
    if not run:
        no_model_yet("ios_share", "export it")
        return
    with box("columns wide-first"):
        _ExportForm(workspace, run)
    if exports := workspace.contents().exports:
        with card("Exports in this folder"):
            for name in exports:
                with ui.expansion(name).classes("fold"):
                    _verdict(workspace, name)


class _ExportForm:
    def __init__(self, workspace: Workspace, run: Run) -> None:
        self._workspace, self._run, self._job = workspace, run, Job(run.path, "export")
        draft = Draft(self._job.file("draft.yaml"))
        self._form = form = Form(
            {"export_format": "transformers"} | draft.read(), self._on_change, draft.update
        )
        form.labels |= {"export_format": "Format", "model_name_or_path": "Run"}
        form.labels |= {name: label for fields in _FIELDS.values() for name, label in fields.items()}
        with box("stack"):
            with card("Format"):
                choice = ui.radio(_FORMATS, value=form.values["export_format"]).classes("stages pair")
                choice.props("dense aria-label=Format")
                choice.on_value_change(reporting(lambda: form.set("export_format", choice.value)))
                self._fields = Region("fields")
                form.field(_OPTIONS["export_dir"], "Save as", hint="A folder inside the app's folder.")
                form.further_fields(_OPTIONS)
                with box("actions end"):
                    button("Export", self._export, "ios_share", "primary")
            self._refresh = job_view.watch(
                self._job, "Exporting and checking", self._draw_result, self._explain
            )
        with card("The same in a terminal", "Run it from the app's folder."):
            self._command = Region()
        self._show()

    def _settings(self) -> Settings:
        is_gguf = self._form.values["export_format"] == "gguf"
        name = self._workspace.unused(f"{EXPORTS}/{self._run.path.name}{'-gguf' if is_gguf else ''}")
        self._form.show_default("export_dir", name)
        idle = (
            {*_FIELDS["transformers"], "export_size"}
            if is_gguf
            else options_of(GgufOptions, AgreementOptions)
        )
        values = {key: value for key, value in self._form.values.items() if key not in idle}
        return {"model_name_or_path": self._run.name, "export_dir": name} | values

    def _on_change(self, _: str) -> None:
        self._form.show_error()
        self._show()

    def _show(self) -> None:
        self._fields.show(self._draw_fields, self._form.values["export_format"])
        self._command.show(code, as_command("export", self._settings()), "the command")

    def _draw_fields(self, kind: str) -> None:
        for name, label in _FIELDS[kind].items():
            self._form.field(_OPTIONS[name], label)

    def _draw_result(self, job: Job) -> None:
        self._show()  # the default name is taken now
        log = job.log(state.log_start) if (state := job.state()) else ""
        with card(name := job.settings()["export_dir"]):
            _verdict(self._workspace, name, list(map(self._form.reword, warnings_in(log))))

    def _explain(self, error: str) -> str:
        self._form.show_error(error)
        return self._form.reword(error)

    async def _export(self) -> None:
        await self._form.settle()
        settings, workspace, refusals = self._settings(), self._workspace, Refusals()
        with refusals.collecting():
            parse_export_settings(settings)
        with refusals.collecting():
            path = workspace.output_folder("export_dir", name := settings["export_dir"], is_export)
        try:
            refusals.raise_any()
        except UsageError as error:
            if self._form.show_error(str(error)):
                return
            raise
        if is_export(path):
            loss = "The export that is there now is deleted, once the new one has passed its check."
            if not await confirm(f"Replace {name}?", loss, "Replace the export"):
                return
            settings["overwrite_export_dir"] = True
        await job_view.start(workspace, functools.partial(self._job.submit, settings, workspace.root))
        await self._refresh()


def _verdict(workspace: Workspace, name: str, warnings: Sequence[str] = ()) -> None:
    try:
        record = read_mapping(workspace.inside(Path(name, EXPORT_RECORD)))
    except UsageError as error:
        notice("error", str(error))
        return
    notice(
        "warning" if warnings or "not checked" in record["difference"] else "info",
        record["difference"],
        "The check's verdict",
    )
    notices("warning", warnings)
    if workspace.gives_scores(name):
        text(
            "A reward model is not served. transformers loads it with AutoModelForSequenceClassification.",
            "faint",
            "p",
        )
        return
    text("This command serves it behind an OpenAI-compatible URL.", "faint", "p")
    code(shlex.join(["llmtune", "serve", "--model_name_or_path", name]), "the command that serves it")
    if file := next((path for path in record["files"] if path.endswith(".gguf")), None):
        text("These run it in Ollama.", "faint", "p")
        model = file.rpartition("-")[0]
        commands = (["ollama", "create", model, "-f", f"{name}/Modelfile"], ["ollama", "run", model])
        code("\n".join(map(shlex.join, commands)), "the commands for Ollama")
