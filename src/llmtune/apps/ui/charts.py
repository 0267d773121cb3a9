"""Draws curves and bars with ECharts, in colours that suit the light and the dark page."""

from collections.abc import Mapping, Sequence
from typing import Any

from nicegui import ui

from llmtune.apps.ui.widgets import box, clean, text
from llmtune.runs.report.charts import COLOURS, Chart

_INK, _RULE, _MOST_MARKED = "#858d9c", "#858d9c33", 30
_AXIS = {
    "axisLabel": {"color": _INK, "fontSize": 11, "hideOverlap": True},
    "axisLine": {"lineStyle": {"color": _RULE}},
    "axisTick": {"show": False},
    "splitLine": {"lineStyle": {"color": _RULE}},
}
_NO_GRID = {"splitLine": {"show": False}}
_COMMON = {
    "animation": False,
    "color": COLOURS,
    "grid": {"left": 4, "right": 12, "top": 12, "bottom": 4, "containLabel": True},
    "tooltip": {"trigger": "axis", "renderMode": "richText", "confine": True},  # which is no HTML
    "aria": {"enabled": True},
}


class Charts(ui.element):
    """A grid of line charts, which are updated in place."""

    def __init__(self) -> None:
        super().__init__()
        self.classes("charts")
        self._charts: Sequence[Chart] = ()
        self._plots: list[ui.echart] = []
        self._values: list[list[Any]] = []

    def show(self, charts: Sequence[Chart], colours: Sequence[str] = ()) -> None:
        """`colours` names the lines that keep one colour in all of the charts."""
        if charts == self._charts:
            return
        if _outline(charts) != _outline(self._charts):
            with self.clear():
                self._plots, self._values = [], []
                for chart in charts:
                    self._draw(chart, colours)
        self._charts = charts
        for chart, plot, values in zip(charts, self._plots, self._values, strict=True):
            plot.options["series"] = _lines(chart, colours)
            for value, series in zip(values, chart.series, strict=True):
                value.text = series.summary

    def _draw(self, chart: Chart, colours: Sequence[str]) -> None:
        with box("card", "figure"):
            with box(tag="figcaption"):
                text(chart.title, tag="h3")
                self._values.append([])
                for index, series in enumerate(chart.series):
                    with box("key", "span"):
                        box(tag="i").style(f"background: {_colour(series.name, index, colours)}")
                        text(series.name, tag="span")
                        self._values[-1].append(text("", tag="b"))
            steps = _AXIS | _NO_GRID | {"type": "value", "minInterval": 1, "min": 0, "splitNumber": 4}
            axes = {"xAxis": steps, "yAxis": _AXIS | {"type": "value", "scale": True, "splitNumber": 3}}
            self._plots.append(ui.echart(_COMMON | axes, renderer="svg"))


def lengths(counts: Mapping[int, int], cutoff: int) -> None:
    """Draws how many sequences there are up to each length, on an axis that reaches the cutoff."""
    limits = [min(counts)]
    while limits[-1] < max(cutoff, *counts):
        limits.append(2 * limits[-1])
    last = next(index for index, limit in enumerate(limits) if limit >= cutoff)
    mark = {
        "symbol": "none",
        "lineStyle": {"color": COLOURS[4]},
        "label": {"formatter": f"cutoff {cutoff:,}", "color": _INK, "align": "right", "distance": 0},
        "data": [{"xAxis": last}],
    }
    options = {
        "xAxis": _AXIS
        | _NO_GRID
        | {"type": "category", "data": [f"≤ {min(limit, cutoff):,}" for limit in limits]},
        "yAxis": _AXIS | {"type": "value", "minInterval": 1, "splitNumber": 3},
        "series": [
            {
                "type": "bar",
                "name": "sequences",
                "data": [counts.get(limit, 0) for limit in limits],
                "markLine": mark,
            }
        ],
    }
    ui.echart(_COMMON | options, renderer="svg")


def _outline(charts: Sequence[Chart]) -> list[list[str]]:
    return [[chart.title, *(series.name for series in chart.series)] for chart in charts]


def _colour(name: str, index: int, colours: Sequence[str]) -> str:
    return COLOURS[(colours.index(name) if name in colours else index) % len(COLOURS)]


def _lines(chart: Chart, colours: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "type": "line",
            "name": clean(series.name),
            "color": _colour(series.name, index, colours),
            "showSymbol": len(series.xs) <= _MOST_MARKED,
            "symbol": "circle",
            "data": [[round(x), float(f"{y:.5g}")] for x, y in zip(series.xs, series.ys, strict=True)],
        }
        for index, series in enumerate(chart.series)
    ]
