"""Draws the fields of a new run: the few that matter for its stage, and a search for all the others."""

import functools
from collections.abc import Collection

from nicegui import ui

from llmtune.apps.ui import uploads
from llmtune.apps.ui.form import Form, Suggestions
from llmtune.apps.ui.pages.choices import models_in
from llmtune.apps.ui.settings import Option, options_of, stage_of, training_options
from llmtune.apps.ui.widgets import Region, box, button, card, reporting, text
from llmtune.apps.ui.workers import Worker
from llmtune.apps.ui.workspace import Workspace
from llmtune.stages.options import GROUPS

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
FIRST = ("stage", "model_name_or_path", "dataset", "output_dir")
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
_MOST_MATCHES = 24
_trainer_options: dict[str, Option] = {}


class RunFields:
    def __init__(self, workspace: Workspace, form: Form) -> None:
        self._workspace, self._form = workspace, form
        self._elsewhere: Collection[str] = ()
        self._main = Region()
        with card("More settings"):
            self._set = Region("fields")
            self._search = ui.input(placeholder="Search by name or meaning, such as rank or quantize")
            self._search.props('outlined dense clearable debounce=150 aria-label="Search the settings"')
            self._search.on_value_change(self._show_fields)
            self._matches = Region("fields")
        ui.timer(0, reporting(self._fetch_trainer_options), once=True)

    def show(self, elsewhere: Collection[str]) -> None:
        """The settings that the page shows `elsewhere` get a field here only from a search."""
        self._elsewhere = elsewhere
        self._show_fields()

    def _options(self) -> dict[str, Option]:
        values = self._form.values
        method = str(values.get("finetuning_type", "lora"))
        return training_options(stage_of(values), method) | _trainer_options | _OF_THE_TRAINER

    def _show_fields(self) -> None:
        options, values = self._options(), self._form.values
        is_online = "reward_model" in options
        main = [name for name in _MAIN if name in options and (name != "max_new_tokens" or is_online)]
        self._main.show(self._draw_main, [options[name] for name in main])
        others = {name: option for name, option in options.items() if name not in (*main, *FIRST)}
        query = (self._search.value or "").strip()
        matches = sorted(
            (option for option in others.values() if query and option.matches(query)),
            key=lambda option: query not in option.name,
        )
        listed = {option.name for option in matches[:_MOST_MATCHES]}
        # A setting that is unknown stays in sight, so that its error has a place.
        known, drawn = options_of(*GROUPS) | options, {*main, *FIRST, *listed, *self._elsewhere}
        chosen = [known.get(name, Option(name, "", "")) for name in values if name not in drawn]
        self._set.show(self._draw_fields, chosen)
        if query:
            above = [name for name in main if options[name].matches(query)]
            self._matches.show(self._draw_matches, matches, above)
        else:
            self._matches.show(
                self._draw_headings, list(dict.fromkeys(option.heading for option in others.values()))
            )

    def _draw_main(self, options: list[Option]) -> None:
        suggestions: dict[str, Suggestions] = {
            "reward_model": functools.partial(models_in, self._workspace, gives_scores=True),
            "reward_function": functools.partial(uploads.reward_functions, self._workspace),
            "teacher_model": functools.partial(models_in, self._workspace),
        }
        with card("Main settings"), box("fields"):
            for option in options:
                self._form.field(option, _MAIN[option.name], suggestions.get(option.name))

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

    async def _fetch_trainer_options(self) -> None:
        if not _trainer_options:
            worker = Worker()
            try:
                options = await worker.call("trainer_options")
                _trainer_options.update({option.name: option for option in options})
            finally:
                worker.close()
            self._show_fields()
