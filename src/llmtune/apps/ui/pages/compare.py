"""Sets runs side by side."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui.charts import Charts
from llmtune.apps.ui.history import history_of
from llmtune.apps.ui.pages import evaluation
from llmtune.apps.ui.pages.evaluate import Evaluation
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import Settings, as_text, from_text, without_defaults
from llmtune.apps.ui.widgets import (
    Region,
    address,
    card,
    empty,
    heading,
    keep_up,
    link,
    notice,
    notices,
    table,
    text,
)
from llmtune.apps.ui.workspace import Workspace
from llmtune.commands.runs import differing
from llmtune.commands.sweep.results import as_columns, read_sweep, verdict
from llmtune.core.file_names import MANIFEST, METRICS, SWEEP
from llmtune.errors import UsageError
from llmtune.result import SweepResult
from llmtune.runs.report.charts import COLOURS, Chart, Series
from llmtune.runs.report.curves import TRAINING
from llmtune.stages.registry import DEFAULT_STAGE

_MOST_CHARTS, _MOST_TRIALS = 6, len(COLOURS)


@dataclass(frozen=True)
class _Look:
    runs: dict[str, Run] = field(default_factory=dict)
    curves: dict[str, list[Chart]] = field(default_factory=dict)
    sweeps: list[SweepResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def draw(workspace: Workspace, query: QueryParams) -> None:
    names = list(dict.fromkeys(query.getlist("run")))

    def reopen() -> None:
        if choice.value != names and not choice.is_showing_popup:
            ui.navigate.to(address("/compare", run=choice.value))

    contents = workspace.contents()
    with heading("Compare", "Curves, settings and evaluations, side by side."):
        choices = sorted({*contents.runs, *contents.sweeps, *names})
        choice = ui.select(choices, label="Runs", value=names, multiple=True)
        choice.props("outlined dense use-chips").classes("long").on("popup-hide", reopen)
        choice.on_value_change(reopen)
    if names:
        _Comparison(workspace, names)
        return
    advice = "Pick them above. One is enough to compare it with its base model."
    with empty("stacked_line_chart", "Choose the runs", advice):
        for sweep in contents.sweeps:
            link(f"The trials of {sweep}", "/compare", run=sweep)


class _Comparison:
    """Each of its names is a run's or a sweep's. A sweep stands for its best trials."""

    def __init__(self, workspace: Workspace, names: list[str]) -> None:
        self._workspace, self._names, self._runs = workspace, names, list[Run]()
        self._problems, self._sweeps, self._evaluation = Region(), Region(), Region()
        self._charts, self._differences, self._recorded = Charts(), Region(), Region()
        keep_up(self._read, self._show)

    def _read(self) -> _Look:
        look, workspace = _Look(), self._workspace
        for name in self._names:
            with _leaving_out(name, look.problems):
                if workspace.inside(Path(name, SWEEP)).exists():
                    look.sweeps.append(read_sweep(workspace.inside(name)))
                else:
                    self._add_run(name, look)
        for sweep in look.sweeps:
            begun = [trial.path for trial in sweep.trials if trial.step]
            for name in sorted(map(self._name_of, begun[:_MOST_TRIALS])):
                with _leaving_out(name, look.problems):
                    self._add_run(name, look)
        return look

    def _add_run(self, name: str, look: _Look) -> None:
        if (run := self._workspace.run(name)).status == "unreadable":
            raise UsageError(run.error)
        look.curves[run.name] = history_of(run.file(METRICS)).charts()
        look.runs[run.name] = run

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self._workspace.root).as_posix()

    def _show(self, look: _Look) -> None:
        self._runs = runs = list(look.runs.values())
        names, trials = list(look.runs), {trial.path for sweep in look.sweeps for trial in sweep.trials}
        self._problems.show(notices, "warning", look.problems)
        self._sweeps.show(self._draw_sweeps, look.sweeps)
        self._charts.show(_overlaid(look.curves), names)
        # A sweep's own table says how its trials differ.
        has_table = len(runs) > 1 and (len(look.sweeps) > 1 or any(run.path not in trials for run in runs))
        self._differences.show(
            _draw_differences if has_table else None, names, _differences(runs, self._workspace.root)
        )
        self._recorded.show(self._draw_recorded, [run.summary.evaluations for run in runs])
        self._evaluation.show(self._draw_evaluation, {run.name: run.has_model for run in runs})

    def _draw_sweeps(self, sweeps: list[SweepResult]) -> None:
        for sweep in sweeps:
            with card(f"The trials of {self._name_of(sweep.output_dir)}"):
                text(_within(self._workspace.root, verdict(sweep)), "lines")
                if sweep.trials:
                    columns = as_columns(sweep)
                    table(list(columns), zip(*columns.values(), strict=True), "ranking")
                notices(
                    "error", (f"{trial.path.name}: {trial.error}" for trial in sweep.trials if trial.error)
                )
                if len(sweep.trials) > _MOST_TRIALS:
                    text(
                        f"The charts have the best {_MOST_TRIALS} trials. Pick any other above.", "faint", "p"
                    )
                if sweep.winner:
                    link("Open the winner", "/run", name=self._name_of(sweep.winner.path))

    def _draw_recorded(self, _: object) -> None:
        evaluation.recorded_evaluations(self._runs)

    def _draw_evaluation(self, _: object) -> None:
        if trained := [run for run in self._runs if run.has_model]:
            Evaluation(self._workspace, trained)
        if untrained := [run.name for run in self._runs if not run.has_model]:
            notice("info", f"Only a finished run can be evaluated, which leaves out {', '.join(untrained)}.")


@contextmanager
def _leaving_out(name: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, OSError) as error:
        problems.append(f"{name} is left out. {error}")


def _overlaid(curves: dict[str, list[Chart]]) -> list[Chart]:
    """Makes a chart for each metric and data set, with a line for each run."""
    lines: dict[str, list[Series]] = {}
    for run, charts in curves.items():
        for chart in charts:
            for series in chart.series:
                title = chart.title if series.name == TRAINING else f"{chart.title}, {series.name}"
                lines.setdefault(title, []).append(replace(series, name=run))
    shared_first = sorted(lines.items(), key=lambda item: -len(item[1]))
    return [Chart(title, tuple(series)) for title, series in shared_first[:_MOST_CHARTS]]


def _differences(runs: list[Run], root: Path) -> list[list[str]]:
    """Returns a row for each setting that differs, with each run's value.

    A run chooses its defaults as it starts. Until then, it can differ only in what someone has entered.
    """
    columns = [_comparable(run.summary.settings, root) for run in runs]
    has_begun = [(run.path / MANIFEST).exists() for run in runs]
    # A default is no difference from a run that has no use for the setting, or is older than it.
    begun = itertools.compress(runs, has_begun)
    known = {*differing([without_defaults(run.summary.settings) for run in begun])}
    for run, is_complete in zip(runs, has_begun, strict=True):
        if not is_complete:
            known.update(run.summary.settings)
        elif run.state:
            known.update(without_defaults(run.submitted_settings()))
    blanks = ["-" if is_complete else "default" for is_complete in has_begun]
    return [
        [name, *(as_text(value) or blank for value, blank in zip(values, blanks, strict=True))]
        for name, values in differing(columns).items()
        if name in known
    ]


def _comparable(settings: Settings, root: Path) -> Settings:
    """A form has `1e-3` and `data/a.csv`, where its run saves 0.001 and the whole path."""
    texts = {name: _within(root, as_text(value, name)) for name, value in settings.items()}
    return {"stage": DEFAULT_STAGE} | {name: from_text(texts[name], name) for name in texts}


def _within(root: Path, words: str) -> str:
    return words.replace(f"{root}{os.sep}", "")


def _draw_differences(names: list[str], rows: list[list[str]]) -> None:
    with card("Settings that differ"):
        if rows:
            table(["Setting", *names], rows, "flags")
        else:
            text("These runs have the same settings.", "faint", "p")
