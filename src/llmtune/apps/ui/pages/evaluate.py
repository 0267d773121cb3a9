"""Evaluates a run on its page, or several side by side on Compare."""

import functools

from nicegui import ui

from llmtune.apps.ui import job_view, uploads
from llmtune.apps.ui.drafts import Draft
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.jobs import FOLDER, Job
from llmtune.apps.ui.pages import evaluation
from llmtune.apps.ui.pages.checking import COLUMNS, Checker, kind_of
from llmtune.apps.ui.pages.choices import models_in
from llmtune.apps.ui.pages.upload_box import UploadBox
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import Settings, options_of
from llmtune.apps.ui.widgets import box, button, text
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.config.command_options import CommandOptions, DecodingOptions
from llmtune.core.config.data_options import COLUMN_SUFFIXES
from llmtune.core.config.declaration import Use
from llmtune.core.config.requests import options_for
from llmtune.stages.options import GROUPS

_OPTIONS = options_of(CommandOptions, DecodingOptions, *GROUPS)
_FIXED = ("model_name_or_path", "compare", "output_file")
_TASKS = ("generation", "loss", "preference")


class Evaluation:
    """An evaluation is kept in the first of its runs, so the one that has the latest of them comes first."""

    def __init__(self, workspace: Workspace, runs: list[Run]) -> None:
        self._workspace, self._names = workspace, [run.name for run in runs]
        first = max(runs, key=self._evaluated_at)
        self._first, self._job = first, Job(first.path, "eval")
        is_pretrained = kind_of(first.summary.settings) == "documents"
        self._kind = "preferences" if first.gives_scores else "documents" if is_pretrained else "chats"
        draft = Draft(self._job.file("draft.yaml"))
        self._form = Form(draft.read() or self._first_values(), self._check, draft.update)
        with ui.expansion("Evaluate", icon="fact_check").classes("card fold task") as self._fold:
            text(f"Score {', '.join(self._names)} on records that were not trained on.", "faint", "p")
            self._checker = Checker(self._form, "This evaluation would not start")
            self._draw_fields()
            with box("spread"):
                has_base = not first.gives_scores and not first.summary.settings.get("train_from_scratch")
                self._with_base = ui.checkbox("Also the base model", value=has_base).set_enabled(has_base)
                button("Start the evaluation", self._evaluate, "play_arrow", "primary")
        self._fold.on_value_change(lambda: self._form.refresh())
        results = functools.partial(evaluation.results, first.name)
        self._refresh = job_view.watch(self._job, "Evaluating", results, self._checker.explain, self._covers)

    def _covers(self, job: Job) -> bool:
        settings = job.settings()
        return {*self._names} <= {settings["model_name_or_path"], *settings.get("compare", [])}

    def _evaluated_at(self, run: Run) -> int:
        state = (job := Job(run.path, "eval")).state()
        return state.submitted if state and self._covers(job) else 0

    def _first_values(self) -> Settings:
        if self._job.state():
            return {name: value for name, value in self._job.settings().items() if name not in _FIXED}
        held_out = next(iter(self._first.summary.settings.get("eval_dataset", {}).values()), None)
        return {"dataset": held_out} if held_out else {}

    def _draw_fields(self) -> None:
        form, workspace = self._form, self._workspace
        metrics = functools.partial(uploads.reward_functions, workspace)
        reward_models = functools.partial(models_in, workspace, gives_scores=True)
        with box("fields"):
            form.field(_OPTIONS["dataset"], "Test data", workspace.data_names, "")
            form.field(_OPTIONS["metric"], "Metric", metrics, "By default, the one that suits the data.")
            form.field(_OPTIONS["task"], "Task", lambda: _TASKS, "By default, the one that suits the model.")
            form.field(
                _OPTIONS["reward_model"], "Reward model", reward_models, "It also scores the completions."
            )
            form.field(_OPTIONS["max_samples"], "Records", hint="By default, all of them.")
            form.field(_OPTIONS["max_new_tokens"], "Completion length", hint="")
            form.show_default("max_new_tokens", str(DecodingOptions.model_fields["max_new_tokens"].default))
        further = (options_for(Use.EVAL) & _OPTIONS.keys()) - {*_FIXED, *COLUMNS[self._kind]}
        form.further_fields({name: _OPTIONS[name] for name in further})
        UploadBox(workspace, form)
        self._checker.draw_pickers()

    def _settings(self) -> Settings:
        name = self._first.name
        others = [other for other in self._names if other != name] + (
            ["base"] if self._with_base.value else []
        )
        settings = {"model_name_or_path": name, **self._form.values} | ({"compare": others} if others else {})
        return settings | {"output_file": f"{name}/{FOLDER}/eval/result.json"}

    async def _check(self, changed: str) -> None:
        if not self._fold.value:  # a check imports the metric's file, which a look at a run should not do
            return
        await self._checker.begin(changed, self._kind)
        await self._checker.check("review_evaluation", self._settings())
        self._checker.close()
        # Only the job finds out for certain, but it may wait long for its device.
        peeked, settings = self._checker.peeked, self._first.summary.settings | self._form.values
        has_names = any(value for name, value in settings.items() if name.endswith(COLUMN_SUFFIXES))
        if self._checker.review.findings and peeked.columns and not (peeked.format or has_names):
            self._checker.ask_for_columns()

    async def _evaluate(self) -> None:
        if await self._checker.passes():
            settings, workspace = self._checker.applying(self._settings()), self._workspace
            await job_view.start(workspace, functools.partial(self._job.submit, settings, workspace.root))
            await self._refresh()
