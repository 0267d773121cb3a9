"""Sets runs side by side."""

from dataclasses import replace

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui.charts import Charts
from llmtune.apps.ui.history import history_of
from llmtune.apps.ui.pages import evaluation
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import as_text
from llmtune.apps.ui.widgets import Region, address, card, empty, heading, keep_up, notice, table, text
from llmtune.apps.ui.workspace import Workspace
from llmtune.commands.runs import differing
from llmtune.core.file_names import METRICS
from llmtune.runs.report.charts import Chart, Series
from llmtune.runs.report.curves import TRAINING

_MOST_CHARTS = 6


def draw(workspace: Workspace, query: QueryParams) -> None:
    runs = [workspace.run(name) for name in dict.fromkeys(query.getlist("run"))]
    names = [run.name for run in runs]

    def reopen() -> None:
        if choice.value != names and not choice.is_showing_popup:
            ui.navigate.to(address("/compare", run=choice.value))

    with heading("Compare", "Curves, settings and evaluations, side by side."):
        choice = ui.select(
            sorted({*workspace.contents().runs, *names}), label="Runs", value=names, multiple=True
        )
        choice.props("outlined dense use-chips").classes("long").on("popup-hide", reopen)
        choice.on_value_change(reopen)
    if not runs:
        with empty(
            "stacked_line_chart",
            "Choose the runs",
            "Pick them above. One is enough to compare it with its base model.",
        ):
            return

    def show(found: tuple[list[Run], list[Chart]]) -> None:
        charts.show(found[1], names)
        recorded.show(draw_recorded, [run.summary.evaluations for run in found[0]])

    def draw_recorded(_: object) -> None:
        evaluation.recorded_evaluations(runs)

    def look() -> tuple[list[Run], list[Chart]]:
        return [run for run in workspace.runs() if run.name in names], _overlaid(runs)

    charts = Charts()
    if len(runs) > 1:
        _differences(runs)
    recorded = Region()
    if trained := [run for run in runs if run.has_model]:
        evaluation.draw(workspace, trained)
    if untrained := [run.name for run in runs if not run.has_model]:
        notice("info", f"Only a finished run can be evaluated here, which leaves out {', '.join(untrained)}.")
    keep_up(look, show)


def _overlaid(runs: list[Run]) -> list[Chart]:
    """Makes a chart for each metric and data set, with a line for each run."""
    lines: dict[str, list[Series]] = {}
    for run in runs:
        for chart in history_of(run.file(METRICS)).charts():
            for series in chart.series:
                title = chart.title if series.name == TRAINING else f"{chart.title}, {series.name}"
                lines.setdefault(title, []).append(replace(series, name=run.name))
    shared_first = sorted(lines.items(), key=lambda item: -len(item[1]))
    return [Chart(title, tuple(series)) for title, series in shared_first[:_MOST_CHARTS]]


def _differences(runs: list[Run]) -> None:
    with card("Settings that differ"):
        if found := differing([run.summary.settings for run in runs]):
            rows = (
                [name, *(as_text(value, name) or "-" for value in values)] for name, values in found.items()
            )
            table(["Setting", *(run.name for run in runs)], rows, "flags")
        else:
            text("These runs have the same settings.", "faint", "p")
