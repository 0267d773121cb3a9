"""Shows evaluations' results, with their intervals and failures."""

from collections.abc import Mapping, Sequence
from typing import Any

from nicegui import ui

from llmtune.apps.ui.jobs import FOLDER, Job
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import as_command
from llmtune.apps.ui.widgets import Region, box, card, code, link, table, text
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import EVALUATIONS
from llmtune.runs.report.charts import COLOURS
from llmtune.runs.store.outcome import evaluations_of

_METRICS_FIRST, _METRICS_SHOWN, _FAILURES_ON_A_PAGE = 2, 12, 5


def recorded_evaluations(runs: Sequence[Run]) -> None:
    """Shows what `llmtune eval` has recorded in the runs, wherever it was started."""
    found = [(run, name, evaluation) for run in runs for name, evaluation in evaluations_of(run.path).items()]
    if not found:
        return
    with card("Recorded evaluations", "Each figure has its 95% interval."):
        rows = (
            [
                run.name,
                f"{evaluation.data} ({evaluation.count:,})",
                metric,
                _figure(value, evaluation.intervals.get(metric)),
                f"{evaluation.base[metric]:.4g}" if metric in evaluation.base else "",
            ]
            for run, _, evaluation in found
            for metric, value in list(evaluation.metrics.items())[:2]
        )
        table(["Run", "Data", "Metric", "Result", "Base"], rows)
        with box("actions"):
            for run, name, _ in found:
                if run.file(page := f"{EVALUATIONS}/{name}.html").exists():
                    link(f"The failures of {run.name} on {name}", "/report", name=f"{run.name}/{page}").props(
                        "target=_blank"
                    )


def results(run: str, job: Job) -> None:
    result = read_mapping(job.file("result.json"))
    models = [result, *result.get("comparisons", [])]
    with card(
        "Results",
        f"{result['count']:,} items. A bar is a 95% interval, and a difference is taken item by item.",
    ):
        metrics = list(result["metrics"])
        for metric in metrics[:_METRICS_FIRST]:
            _intervals(metric, models)
        if further := metrics[_METRICS_FIRST:_METRICS_SHOWN]:
            with ui.expansion("More metrics").classes("fold"):
                for metric in further:
                    _intervals(metric, models)
        link("Open the full report", "/report", name=f"{run}/{FOLDER}/eval/result.eval.html").props(
            "target=_blank"
        )
        with ui.expansion("The same in a terminal").classes("fold"):
            code(as_command("eval", job.settings()), "the command")
    if failures := [item for item in result["items"] if "failure" in item]:
        others = [(model["model"], {item["item"]: item for item in model["items"]}) for model in models[1:]]
        with ui.expansion("Failing examples").classes("card fold"):
            text(f"{result['model']} fails {len(failures):,} of {result['count']:,} items.", "faint", "p")
            region = Region()

            def turn_to(page: int) -> None:
                page_items = failures[(page - 1) * _FAILURES_ON_A_PAGE :][:_FAILURES_ON_A_PAGE]
                region.show(_failures, result["model"], page_items, others)

            turn_to(1)
            if (pages := -(-len(failures) // _FAILURES_ON_A_PAGE)) > 1:
                ui.pagination(
                    1, pages, direction_links=True, on_change=lambda event: turn_to(event.value or 1)
                ).props("max-pages=7")


def _intervals(metric: str, models: Sequence[Mapping[str, Any]]) -> None:
    models = [model for model in models if metric in model["metrics"]]
    spans = [model["intervals"].get(metric) or [model["metrics"][metric]] * 2 for model in models]
    low, high = min(0, *(span[0] for span in spans)), max(1, *(span[1] for span in spans))

    def offset(value: float) -> str:
        return f"{(value - low) / (high - low):.2%}"

    with box("intervals"):
        text(metric.replace("_", " "), "whole", "h3")
        for number, (model, span) in enumerate(zip(models, spans, strict=True)):
            value = model["metrics"][metric]
            text(model["model"], "model")
            with box("track").style(f"color: {COLOURS[number % len(COLOURS)]}"):
                box("span").style(f"left: {offset(span[0])}; width: {offset(low + span[1] - span[0])}")
                box("point").style(f"left: {offset(value)}")
            with box("figure"):
                text(_figure(value, model["intervals"].get(metric)))
                if gap := model.get("differences", {}).get(metric) if number else None:
                    text(
                        f"Difference of the first: {_figure(gap['difference'], gap['interval'], '+')}",
                        "faint small",
                    )


def _figure(value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    return f"{value:{sign}.3g}" + (
        f" ({interval[0]:{sign}.3g} to {interval[1]:{sign}.3g})" if interval else ""
    )


def _failures(name: str, items: list[dict[str, Any]], others: list[tuple[str, dict[str, Any]]]) -> None:
    for item in items:
        with box("exchange"):
            text(item["prompt"], "prompt lines")
            rows = [["expected", item["reference"]], [name, item["prediction"]]]
            rows += [[model, by_key[item["item"]].get("prediction", "passes")] for model, by_key in others]
            table([], rows, "flags")
            text(item["failure"], "failure small")
