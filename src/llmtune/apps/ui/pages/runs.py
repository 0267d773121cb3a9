"""Lists the folder's runs."""

from datetime import datetime
from pathlib import Path
from typing import Any

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.widgets import Region, address, box, button, clean, empty, heading, keep_up, waiting
from llmtune.apps.ui.workspace import Workspace

_COLUMNS = {
    "name": "Run",
    "stage": "Stage",
    "model": "Model",
    "status": "Status",
    "share": "Progress",
    "result": "Result",
    "changed": "Started",
}
_WIDE_ONLY = {"classes": "wide-only", "headerClasses": "wide-only"}
# Vue sets whatever is between double braces as text.
_CELLS = {
    "name": '<a :href="props.row.link" class="name">{{ props.value }}</a>',
    "status": """<span :class="'pill ' + props.value">{{ props.value }}</span>""",
    "share": """<div class="progress">
        <div class="meter"><div :style="{width: 100 * props.value + '%'}"></div></div>
        <span>{{ props.row.steps }}</span></div>""",
}


def draw(workspace: Workspace, _: QueryParams) -> None:
    def go_to_comparison() -> None:
        ui.navigate.to(address("/compare", run=[row["name"] for row in table.selected]))

    def show(runs: list[Run]) -> None:
        state.show(None if runs else _no_runs)
        listing.visible = comparing.visible = bool(runs)
        if (rows := list(map(_row, runs))) != table.rows:
            table.rows = rows

    with heading("Runs", "Every run in this folder, whether it was started here or in a terminal."):
        comparing = button("Compare", go_to_comparison, "stacked_line_chart")
        button("New run", lambda: ui.navigate.to("/new"), "add", "primary")
    state = Region()
    state.show(waiting, "Reading the runs…")
    with box("card flush") as listing:
        search = ui.input(placeholder="Filter by name, stage, model or status")
        search.props('outlined dense clearable aria-label="Filter the runs"').classes("search")
        columns = [
            {"name": name, "label": label, "field": name, "sortable": name != "result", "align": "left"}
            | ({} if name in ("name", "status", "result") else _WIDE_ONLY)
            for name, label in _COLUMNS.items()
        ]
        table = ui.table(rows=[], columns=columns, row_key="name", selection="multiple", pagination=25)
        table.props("flat").bind_filter_from(search, "value")
        table.on_select(lambda: comparing.set_enabled(bool(table.selected)))
        for name, cell in _CELLS.items():
            table.add_slot(f"body-cell-{name}", f'<q-td :props="props">{cell}</q-td>')
        table.add_slot(
            "header-selection", """<q-checkbox v-model="props.selected" dense aria-label="Select all" />"""
        )
        table.add_slot(
            "body-selection",
            """<q-checkbox v-model="props.selected" dense :aria-label="'Select ' + props.key" />""",
        )
    listing.visible = comparing.visible = comparing.enabled = False
    keep_up(workspace.runs, show)


def _row(run: Run) -> dict[str, Any]:
    summary = run.summary
    results = [f"{name} {value:.4g}" for name, value in run.results.items()]
    return {
        "name": clean(run.name),
        "link": address("/run", name=run.name),
        "stage": clean(summary.stage),
        "model": clean(Path(str(summary.settings.get("model_name_or_path", ""))).name),
        "status": run.status,
        "share": summary.step / max(summary.max_steps, 1),
        "steps": f"{summary.step:,} / {summary.max_steps:,}" if summary.max_steps else "",
        "result": clean(next(iter(results), "")),
        "changed": f"{datetime.fromtimestamp(run.changed):%Y-%m-%d %H:%M}" if run.changed else "",
    }


def _no_runs() -> None:
    advice = "Start by looking at your data, or at the sample data, as a model will see it."
    with empty("science", "There are no runs yet", advice):
        button("Choose data", lambda: ui.navigate.to("/data"), "table_rows", "primary")
