"""Shows one run as it goes, and stops, resumes, clones or deletes it."""

import asyncio
import functools
import itertools
import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui import job_view
from llmtune.apps.ui.charts import Charts
from llmtune.apps.ui.deletion import Deletion
from llmtune.apps.ui.history import history_of
from llmtune.apps.ui.pages.evaluate import Evaluation
from llmtune.apps.ui.pages.evaluation import recorded_evaluations
from llmtune.apps.ui.readers import Readers
from llmtune.apps.ui.run_state import RESUMABLE, Run, is_run_or_job
from llmtune.apps.ui.settings import as_command, as_text, without_defaults
from llmtune.apps.ui.widgets import (
    Region,
    address,
    box,
    button,
    card,
    code,
    confirm,
    gigabytes,
    keep_up,
    link,
    log_view,
    meter,
    notice,
    notices,
    status,
    table,
    text,
    tiles,
    waiting,
)
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.file_names import METRICS, ROLLOUTS
from llmtune.runs import devices
from llmtune.runs.report.charts import Chart
from llmtune.runs.store import lock, logs

_CHARTS_FIRST, _RESULTS_SHOWN, _SAMPLES_READ, _LOGS_SHOWN = 3, 3, 1000, 200
_DOING = {"starting": "Loading the model and preparing the data…", "stopping": "Saving after this step…"}


@dataclass(frozen=True)
class _Look:
    run: Run
    charts: list[Chart]
    figures: dict[str, str]
    warnings: list[str]
    log: str
    rollouts: list[dict[str, Any]]
    examples: str


class RunPage:
    def __init__(self, workspace: Workspace, query: QueryParams) -> None:
        self._workspace, self._run = workspace, workspace.run(query.get("name", ""))
        self._process: psutil.Process | None = None
        self._look: _Look | None = None
        with box("heading"):
            self._title, self._actions = Region(""), Region("actions")
        self._state, self._warnings, self._figures = Region(), Region(), Region()
        self._figures.show(waiting, "Reading the run…")
        self._evaluation, self._charts = Region(), Charts()
        with ui.expansion("More curves", on_value_change=self._show_more).classes("fold") as self._more:
            self._more_charts = Charts()
        self._more.visible = False
        self._recorded = Region()
        with box("card flush"):
            with ui.tabs().props("no-caps align=left narrow-indicator") as tabs:
                names = [ui.tab(name) for name in ("Samples", "Log", "Settings")]
            with ui.tab_panels(tabs, value=names[0], animated=False):
                with ui.tab_panel(names[0]):
                    self._step = ui.select([], label="Step", on_change=self._show_samples)
                    self._step.props("outlined dense").classes("short").visible = False
                    self._samples = Region()
                with ui.tab_panel(names[1]):
                    self._log = Region()
                with ui.tab_panel(names[2]):
                    self._settings = Region()
        self._refresh = keep_up(self._read, self._show)

    def _read(self) -> _Look | str:
        try:
            run = self._workspace.run(self._run.name)
            history = history_of(run.file(METRICS))
            charts, examples = history.charts(), run.file("samples.txt")
            is_training = run.status == "training"
            left = history.seconds_left(run.summary.step, run.summary.max_steps) if is_training else None
            return _Look(
                run,
                charts,
                _figures(run, left) | self._memory(run),
                run.warnings(),
                run.job.log() or _logged_metrics(run),
                list(itertools.islice(logs.read_backwards(run.file(ROLLOUTS)), _SAMPLES_READ)),
                examples.read_text(encoding="utf-8") if examples.exists() else "",
            )
        except (ValueError, OSError) as error:
            return str(error)

    def _memory(self, run: Run) -> dict[str, str]:
        if run.status != "training":
            return {}
        in_use = run.state.devices if run.state else None
        if gpus := [gpu for gpu in devices.gpus() if in_use is None or gpu.name in in_use]:
            return {
                f"Memory of GPU {gpus[-1].name}": f"{gigabytes(gpus[-1].used)} of {gigabytes(gpus[-1].total)}"
            }
        if not (self._process and self._process.is_running()):
            self._process = lock.holder(run.path)
        with suppress(psutil.Error):
            if self._process:
                return {"Memory": gigabytes(self._process.memory_info().rss)}
        return {}

    def _show(self, look: _Look | str) -> None:
        if isinstance(look, str):
            self._figures.show(notice, "error", look)
            if not is_run_or_job(self._run.path):  # it has been deleted
                self._title.show(text, self._run.name, "", "h1")
                self._actions.show()
                self._state.show()
            return
        self._look, self._run, run = look, look.run, look.run
        self._title.show(
            _title, run.name, run.status, run.summary.stage, run.summary.settings.get("model_name_or_path")
        )
        self._actions.show(self._draw_actions, run.status, run.has_model, bool(run.checkpoints()))
        self._state.show(_state, run.status, run.error, _effect_of_resume(run))
        self._warnings.show(notices, "warning", look.warnings)
        self._figures.show(
            _progress if run.summary.max_steps else None,
            look.figures,
            run.summary.step / max(run.summary.max_steps, 1),
        )
        self._evaluation.show(self._draw_evaluation if run.has_model else None)
        self._charts.show(look.charts[:_CHARTS_FIRST])
        self._more.visible = len(look.charts) > _CHARTS_FIRST
        self._show_more()
        self._recorded.show(self._draw_recorded, run.summary.evaluations)
        self._log.show(log_view, look.log)
        self._settings.show(self._draw_settings, run.summary.settings)
        steps = list(dict.fromkeys(entry["step"] for entry in look.rollouts))
        if steps != self._step.options:
            follows = (
                not self._step.options
                or self._step.value == self._step.options[0]
                or self._step.value not in steps
            )
            self._step.set_options(steps, value=next(iter(steps), None) if follows else self._step.value)
        self._step.visible = bool(steps)
        self._show_samples()

    def _show_more(self) -> None:
        if self._look and self._more.value:
            self._more_charts.show(self._look.charts[_CHARTS_FIRST:])

    def _show_samples(self) -> None:
        if self._look and self._look.rollouts:
            entries = [entry for entry in reversed(self._look.rollouts) if entry["step"] == self._step.value]
            self._samples.show(_completions, entries)
        elif self._look:
            self._samples.show(
                text, self._look.examples or "Samples appear once training has begun.", "sample"
            )

    def _draw_actions(self, word: str, has_model: bool, has_checkpoint: bool) -> None:
        run = self._run
        if word == "queued":
            button("Start now", lambda: run.job.ask("start"), "fast_forward")
        if word == "stopping":
            button("Stop without saving", functools.partial(self._stop, False), "stop", "danger")
        elif run.is_active:
            button("Stop", functools.partial(self._stop, True), "stop")
        elif word in RESUMABLE:
            button("Resume", self._resume, "play_arrow", "primary")
        if not run.gives_scores and (has_model or has_checkpoint):
            button("Chat", lambda: ui.navigate.to(address("/chat", run=run.name)), "forum")
        if has_model:
            button("Export", lambda: ui.navigate.to(address("/export", run=run.name)), "ios_share")
        button("Clone", self._clone, "content_copy")
        if not run.is_active:
            button("Delete", self._delete, "delete_outline", "bare")

    def _draw_evaluation(self) -> None:
        Evaluation(self._workspace, [self._run])

    def _draw_recorded(self, _: object) -> None:
        recorded_evaluations([self._run])

    def _draw_settings(self, settings: dict[str, Any]) -> None:
        run = self._run
        text("This command repeats the run, from the app's folder.", "faint", "p")
        again = without_defaults(run.submitted_settings()) | {"output_dir": f"{run.name}-again"}
        code(as_command("train", again, run.processes()), "the command")
        if run.file("report.html").exists():
            link("Open the run's report", "/report", name=f"{run.name}/report.html").props("target=_blank")
        table(
            ["Setting", "Value"], ([name, as_text(value, name)] for name, value in settings.items()), "flags"
        )

    async def _stop(self, saving: bool) -> None:
        await asyncio.to_thread(self._run.stop, saving)
        await self._refresh()

    async def _resume(self) -> None:
        if self._run.has_yet_to_replace:
            await asyncio.to_thread(Readers(self._workspace, self._run.name).refuse_if_needed)
        await job_view.start(self._workspace, functools.partial(self._run.resume, self._workspace.root))
        await self._refresh()

    def _clone(self) -> None:
        processes = {"num_processes": count} if (count := self._run.processes()) > 1 else {}
        self._workspace.draft().replace(without_defaults(self._run.submitted_settings()) | processes)
        ui.navigate.to("/new")

    async def _delete(self) -> None:
        deletion = await asyncio.to_thread(Deletion, self._workspace, self._run.name)
        if await confirm(f"Delete {self._run.name}?", deletion.consequences(), "Delete the run"):
            await asyncio.to_thread(deletion.carry_out)
            ui.navigate.to("/")


def _figures(run: Run, seconds_left: float | None) -> dict[str, str]:
    figures = {"Step": f"{run.summary.step:,} of {run.summary.max_steps:,}"}
    if seconds_left is not None:
        figures["Time left"] = str(timedelta(seconds=round(seconds_left)))
    results = itertools.islice(run.results.items(), _RESULTS_SHOWN)
    return figures | {name: f"{value:.4g}" for name, value in results}


def _logged_metrics(run: Run) -> str:
    entries = list(itertools.islice(logs.latest_metrics(run.file(METRICS)), _LOGS_SHOWN))
    lines = (
        "  ".join(
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in entry.items()
        )
        for entry in reversed(entries)
    )
    note = "This run printed its log in its own terminal. These are its latest metrics."
    return "\n".join([*lines, "", note]) if entries else ""


def _title(name: str, word: str, stage: str, model: object) -> None:
    with box("titled"):
        text(name, tag="h1")
        status(word)
    text(f"{stage} of {model or 'a model in memory'}", "faint", "p")


def _effect_of_resume(run: Run) -> str:
    if run.has_yet_to_replace:
        return "The finished run that it was to replace is still here. Resume tries again to replace that."
    if checkpoints := run.checkpoints():
        return f"Resume goes on from {checkpoints[0]}."
    return "Resume starts it from the beginning."


def _state(word: str, error: str, resuming: str) -> None:
    if word == "queued":
        notice("info", job_view.QUEUED, "This run is queued")
    elif word in _DOING:
        waiting(_DOING[word])
    elif word == "unreadable":
        notice("error", error, "This run cannot be read")
    elif error:
        notice("error", f"{error}\n\n{resuming} To change a setting, clone the run.", "This run has failed")
    elif word in RESUMABLE:
        notice("info", resuming, "This run is not finished")


def _progress(figures: dict[str, str], share: float) -> None:
    with card():
        tiles(figures.items())
        meter(share, "Progress")


def _completions(entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        with box("exchange"):
            with box("spread"):
                text(entry["prompt"], "prompt lines")
                held_out = "held out · " if entry["split"] == "eval" else ""
                cut = "" if entry["stopped"] else " · cut off"
                reward = "" if entry["reward"] is None else f"reward {entry['reward']:.3g}"
                text(f"{held_out}{reward}{cut}", "faint figure")
            for message in entry.get("episode") or [{"role": "assistant", "content": entry["answer"]}]:
                calls = (
                    json.dumps(call["function"], ensure_ascii=False)
                    for call in message.get("tool_calls") or ()
                )
                content = "\n".join(filter(None, [message.get("content"), *calls]))
                text(content, "lines said" if message["role"] == "assistant" else "lines result")
