"""Exports a run, and shows the verdict of the export's check."""

import functools
import shlex
from pathlib import Path
from typing import Any

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui import job_view
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.jobs import Job, warnings_in
from llmtune.apps.ui.pages.choices import choose_run, no_model_yet
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import Settings, as_command, options_of
from llmtune.apps.ui.widgets import Region, box, button, card, code, heading, notice, notices, text
from llmtune.apps.ui.workspace import EXPORTS, Workspace
from llmtune.core.config.command_options import AgreementOptions, ExportOptions, GgufOptions
from llmtune.core.config.parse import parse_export_settings
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import EXPORT_RECORD
from llmtune.errors import UsageError

_OPTIONS = options_of(ExportOptions, GgufOptions, AgreementOptions)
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
        self._form = Form({}, lambda _: self._show())
        with box("stack"):
            with card("Format"):
                self._format = ui.radio(_FORMATS, value="transformers", on_change=self._show).classes(
                    "stages pair"
                )
                self._format.props("dense aria-label=Format")
                self._fields = Region("fields")
                self._form.field(_OPTIONS["export_dir"], "Save as", hint="A folder inside the app's folder.")
                with box("actions end"):
                    button("Export", self._export, "ios_share", "primary")
            self._refresh: Any = job_view.watch(self._job, "Exporting and checking", self._draw_result)
        with card("The same in a terminal", "Run it from the app's folder."):
            self._command = Region()
        self._show()

    def _settings(self) -> Settings:
        kind = self._format.value
        name = self._workspace.unused(f"{EXPORTS}/{self._run.path.name}{'-gguf' if kind == 'gguf' else ''}")
        self._form.show_default("export_dir", name)
        values = {
            key: value for key, value in self._form.values.items() if key in (*_FIELDS[kind], "export_dir")
        }
        return {"model_name_or_path": self._run.name, "export_dir": name, "export_format": kind} | values

    def _show(self) -> None:
        self._form.show_error()
        self._fields.show(self._draw_fields, self._format.value)
        self._command.show(code, as_command("export", self._settings()), "the command")

    def _draw_fields(self, kind: str) -> None:
        for name, label in _FIELDS[kind].items():
            self._form.field(_OPTIONS[name], label)

    def _draw_result(self, job: Job) -> None:
        with card(name := job.settings()["export_dir"]):
            _verdict(self._workspace, name, job.log(state.log_start) if (state := job.state()) else "")

    async def _export(self) -> None:
        try:
            self._workspace.inside(parse_export_settings(settings := self._settings()).export_dir)
        except UsageError as error:
            if self._form.show_error(str(error)):
                return
            raise
        await job_view.start(
            self._workspace, functools.partial(self._job.submit, settings, self._workspace.root)
        )
        await self._refresh()


def _verdict(workspace: Workspace, name: str, log: str = "") -> None:
    try:
        record = read_mapping(workspace.inside(Path(name, EXPORT_RECORD)))
    except UsageError as error:
        notice("error", str(error))
        return
    warnings = warnings_in(log)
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
