"""Sets up a run, and checks it after each change."""

import functools
import re
import tempfile
from pathlib import Path

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.field_types import takes_text
from llmtune.apps.ui import job_view
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.jobs import Job
from llmtune.apps.ui.pages import findings
from llmtune.apps.ui.pages.choices import FIRST_MODEL, models_in
from llmtune.apps.ui.settings import (
    Option,
    Settings,
    as_command,
    as_text,
    as_yaml,
    options_of,
    training_options,
    without_defaults,
)
from llmtune.apps.ui.widgets import (
    Region,
    address,
    box,
    button,
    card,
    code,
    file_button,
    heading,
    link,
    notice,
    notices,
    reporting,
    table,
    text,
    tiles,
    waiting,
)
from llmtune.apps.ui.workers import Worker
from llmtune.apps.ui.workspace import RUNS, Workspace
from llmtune.core.config.aliases import ALIASES, RENAMED
from llmtune.core.config.types import METRIC_NAMES
from llmtune.core.config.yaml_files import read_settings
from llmtune.errors import UsageError
from llmtune.runs import devices
from llmtune.stages.options import GROUPS
from llmtune.stages.registry import BUILT_IN, DEFAULT_STAGE, STAGE_ALIASES, STAGE_FOR

# The few settings that matter. A stage shows those that it has.
_MAIN = {
    "reward_model": "Reward model",
    "reward_function": "Reward function",
    "teacher_model": "Teacher",
    "finetuning_type": "Method",
    "learning_rate": "Learning rate",
    "num_train_epochs": "Epochs",
    "per_device_train_batch_size": "Batch size",
    "pref_beta": "Beta",
    "num_generations": "Completions per prompt",
    "ppo_kl_coef": "KL weight",
    "max_new_tokens": "Completion length",
    "val_size": "Held out",
}
_FIRST = ("stage", "model_name_or_path", "dataset", "output_dir")
# These are flags of transformers, whose own help needs torch, and so comes a moment after the page.
_OF_THE_TRAINER = {
    "learning_rate": Option("learning_rate", "Training", "The default suits the stage and the method."),
    "num_train_epochs": Option("num_train_epochs", "Training", "Number of passes over the data."),
    "per_device_train_batch_size": Option(
        "per_device_train_batch_size",
        "Training",
        "Examples in a step, on each device. It does not decide the memory.",
        "8",
    ),
}
_MOST_MATCHES, _SETTINGS_BYTES = 24, 1_000_000
_trainer_options: dict[str, Option] = {}


class NewRunPage:
    def __init__(self, workspace: Workspace, query: QueryParams) -> None:
        self._workspace, self._gpus, self._worker = workspace, devices.gpus(), Worker()
        self._form = Form(
            {"stage": DEFAULT_STAGE, "model_name_or_path": FIRST_MODEL} | workspace.draft(), self._on_change
        )
        most = len(self._gpus) or None
        processes = int(query["processes"]) if query.get("processes", "").isdecimal() else 1
        with heading(
            "New run", "Anything that you leave empty keeps its default. The form is saved as you go."
        ):
            file_button("Load YAML", "upload_file", self._on_yaml, _SETTINGS_BYTES)
            button("Reset", functools.partial(self._replace, {}), "restart_alt")
        with box("columns wide-first"):
            with box("stack"):
                self._draw_basics()
                self._main = Region()
                with card("More settings"):
                    self._set = Region("fields")
                    self._search = ui.input(placeholder="Search by name or meaning, such as rank or quantize")
                    self._search.props(
                        'outlined dense clearable debounce=150 aria-label="Search the settings"'
                    )
                    self._search.on_value_change(self._show_fields)
                    self._matches = Region("fields")
            with box("stack sticky"):
                with card("Before you start"):
                    self._verdict = Region()
                    self._other_gpus = ui.input("Estimate for other GPUs", placeholder="8xH100 or 2x48GB")
                    self._other_gpus.props("outlined dense debounce=600").on_value_change(
                        reporting(self._check)
                    )
                    with box("spread"):
                        self._processes = ui.number(
                            "GPUs" if most else "Processes",
                            value=max(min(processes, most or processes), 1),
                            min=1,
                            max=most,
                            precision=0,
                        )
                        self._processes.props("outlined dense").classes("short").on_value_change(
                            reporting(self._check)
                        )
                        self._start = button("Start", self._submit, "play_arrow", "primary")
                        self._start.enabled = False  # until the first check, or an early click would be lost
                self._command = Region()
        self._show_fields()
        ui.context.client.on_delete(lambda: self._worker.close())
        ui.timer(0, reporting(self._check), once=True)
        ui.timer(0, reporting(self._fetch_trainer_options), once=True)

    def _draw_basics(self) -> None:
        options = options_of(*GROUPS)
        with card("Stage"):
            names = dict.fromkeys([*STAGE_FOR.values(), *BUILT_IN])  # the commonest come first
            labels = {name: f"{name}\n{BUILT_IN[name].purpose}" for name in names}
            chosen = str(self._form.values["stage"])
            stage = ui.radio(labels, value=chosen if chosen in labels else None).classes("stages")
            stage.props("dense aria-label=Stage").on_value_change(
                reporting(lambda: self._form.set("stage", stage.value))
            )
        with card("Model and data"):
            self._form.field(options["model_name_or_path"], "Model", models_in(self._workspace))
            self._form.field(options["dataset"], "Data", self._workspace.contents().data)
            self._form.field(options["output_dir"], "Save as", hint="A folder inside the app's folder.")

    def _options(self) -> dict[str, Option]:
        values = self._form.values
        stage = str(values.get("stage", DEFAULT_STAGE))
        return (
            training_options(STAGE_ALIASES.get(stage, stage), str(values.get("finetuning_type", "lora")))
            | _trainer_options
            | _OF_THE_TRAINER
        )

    def _show_fields(self) -> None:
        options, values = self._options(), self._form.values
        is_online = "reward_model" in options
        main = [name for name in _MAIN if name in options and (name != "max_new_tokens" or is_online)]
        self._main.show(self._draw_main, [options[name] for name in main])
        others = {name: option for name, option in options.items() if name not in (*main, *_FIRST)}
        query = (self._search.value or "").strip()
        matches = sorted(
            (option for option in others.values() if query and option.matches(query)),
            key=lambda option: query not in option.name,
        )
        listed = {option.name for option in matches[:_MOST_MATCHES]}
        # A setting that does not apply stays in sight, so that its error has a place.
        known = options_of(*GROUPS) | options
        chosen = [
            known.get(name, Option(name, "", "")) for name in values if name not in (*main, *_FIRST, *listed)
        ]
        self._set.show(self._draw_fields, chosen)
        if query:
            above = [name for name in main if options[name].matches(query)]
            self._matches.show(self._draw_matches, matches, above)
        else:
            self._matches.show(
                self._draw_headings, list(dict.fromkeys(option.heading for option in others.values()))
            )

    def _draw_main(self, options: list[Option]) -> None:
        suggestions = {
            "reward_model": models_in(self._workspace, gives_scores=True),
            "reward_function": list(METRIC_NAMES),
            "teacher_model": models_in(self._workspace),
        }
        with card("Main settings"), box("fields"):
            for option in options:
                self._form.field(option, _MAIN[option.name], suggestions.get(option.name, ()))

    def _draw_fields(self, options: list[Option]) -> None:
        for option in options:
            self._form.field(option)

    def _draw_matches(self, options: list[Option], above: list[str]) -> None:
        for name in above:
            text(f"--{name} is among the main settings, as {_MAIN[name]}.", "faint whole")
        self._draw_fields(options[:_MOST_MATCHES])
        if rest := options[_MOST_MATCHES:]:
            text(f"{len(rest)} more settings match. Add a word to find them.", "faint whole")
        elif not (options or above):
            text("No setting of this stage and method matches.", "faint whole")

    def _draw_headings(self, headings: list[str]) -> None:
        with box("actions whole chips"):
            for topic in (title.partition(",")[0] for title in headings):
                button(topic, functools.partial(self._search.set_value, topic))

    def _settings(self) -> Settings:
        values = self._form.values
        data = Path(as_text(values.get("dataset")).partition(",")[0]).name.partition(".")[0]
        name = self._workspace.unused(
            f"{RUNS}/" + re.sub(r"[^\w-]+", "-", f"{values.get('stage', DEFAULT_STAGE)}-{data}").strip("-")
        )
        self._form.show_default("output_dir", name)
        settings = {"output_dir": name} | values
        return {name: settings[name] for name in dict.fromkeys([*_FIRST, *settings]) if name in settings}

    async def _on_change(self, name: str) -> None:
        self._workspace.save_draft(self._form.values)
        if name in ("stage", "finetuning_type"):
            self._show_fields()
        await self._check()

    async def _check(self) -> None:
        self._worker.close()
        self._worker = worker = Worker()
        self._start.enabled, settings = False, self._settings()
        self._form.show_error()
        self._show_command()
        if "dataset" not in settings:
            self._verdict.show(_no_data)
            return
        self._verdict.show(waiting, "Checking the settings and the data…")
        try:
            self._output_path(settings["output_dir"])
            found = await worker.call("check", settings | self._hardware())
        except UsageError as error:
            self._form.show_error(str(error))
            self._verdict.show(notice, "error", str(error), "This run would not start")
            return
        finally:
            worker.close()
        for name in ("learning_rate", "num_train_epochs"):
            self._form.show_default(name, "" if name in settings else f"{found[name]:g}")
        self._verdict.show(_ready, found, worker.warnings)
        self._start.enabled = True

    def _output_path(self, name: str) -> Path:
        if (path := self._workspace.inside(name)) == self._workspace.root:
            raise UsageError("--output_dir must be a folder inside the app's folder.")
        if (state := Job(path, "train").state()) and state.is_active:
            raise UsageError(f"--output_dir {name} is taken by a run that is under way. Choose another.")
        return path

    def _count(self) -> int:
        return max(min(int(self._processes.value or 1), len(self._gpus) or 1 << 10), 1)

    def _hardware(self) -> Settings:
        """The other GPUs are only asked about. A run starts on this machine."""
        gpus = (self._other_gpus.value or "").strip()
        return {"gpus": gpus} if gpus else {"num_processes": self._count()}

    def _show_command(self) -> None:
        self._command.show(_equivalents, self._settings(), self._count())

    async def _fetch_trainer_options(self) -> None:
        if not _trainer_options:
            worker = Worker()
            try:
                options = await worker.call("trainer_options")
                _trainer_options.update({option.name: option for option in options})
            finally:
                worker.close()
            self._show_fields()

    async def _submit(self) -> None:
        settings, workspace = self._settings(), self._workspace
        if not self._start.enabled:  # a field has changed as the click took the focus from it
            return
        path = self._output_path(settings["output_dir"])
        self._start.enabled = False
        await job_view.start(
            workspace, functools.partial(Job(path, "train").submit, settings, workspace.root, self._count())
        )
        self._form.values.pop("output_dir", None)
        workspace.save_draft(self._form.values)
        ui.navigate.to(address("/run", name=path.relative_to(workspace.root).as_posix()))

    async def _on_yaml(self, file: ui.upload.FileUpload) -> None:
        with tempfile.TemporaryDirectory() as folder:
            await file.save(path := Path(folder, file.name or "settings.yaml"))
            try:
                loaded = read_settings(path, takes_text)
            except UsageError as error:
                raise UsageError(str(error).replace(str(path), file.name)) from None
            is_saved_run = path.read_bytes().startswith(b"format_version:")
        names = {key: str(key).replace("-", "_") for key in loaded if loaded[key] is not None}
        settings = {(ALIASES | RENAMED).get(name, name): loaded[key] for key, name in names.items()}
        if len(settings) < len(names) or "hub_token" in settings:
            problem = (
                "has a token, which is not kept in a form. Set HF_TOKEN instead"
                if "hub_token" in settings
                else "gives one setting under two names"
            )
            raise UsageError(f"{file.name} {problem}.")
        self._replace(without_defaults(settings) if is_saved_run else settings)

    def _replace(self, settings: Settings) -> None:
        processes = settings.pop("num_processes", None)
        self._workspace.save_draft(settings)
        ui.navigate.to(address("/new", processes=processes) if processes else "/new")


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
