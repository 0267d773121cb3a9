"""Draws curves and histograms with matplotlib, which is imported only when there is something to draw."""

import io
import math
import re
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import ArrayLike

from llmtune.core.file_names import PLOT

COLOURS = ("#2f7ed8", "#e8710a", "#1a9e6e", "#b455c6", "#d6455d", "#9a8a1c")  # legible on white and on black

_MOST_POINTS, _MOST_MARKED, _BINS = 400, 30, 24
_STYLE = {
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#8888",
    "grid.linewidth": 0.4,
    **dict.fromkeys((f"axes.spines.{side}" for side in ("left", "right", "top", "bottom")), False),
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
    "font.family": "DejaVu Sans",
    "text.parse_math": False,  # a `$` in a name is only a dollar sign
    "svg.fonttype": "none",  # the browser sets the text, in the page's colour
    "svg.hashsalt": "llmtune",  # or the ids would be random
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_CHINESE_FONTS = {"Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Heiti TC", "Microsoft YaHei"}


@dataclass(frozen=True)
class Series:
    name: str
    summary: str  # the last value, or the mean
    xs: tuple[float, ...]  # steps, or the edges of bins
    ys: tuple[float, ...]


@dataclass(frozen=True)
class Chart:
    title: str
    series: tuple[Series, ...]
    is_histogram: bool = False


def curves(title: str, lines: Mapping[str, ArrayLike]) -> Chart:
    """Makes a line chart of steps and their values. A long run's neighbouring points are averaged."""
    series = []
    for name, line in lines.items():
        points = numpy.array(line, float).reshape(-1, 2)
        starts = numpy.arange(0, len(points), math.ceil(len(points) / _MOST_POINTS))
        xs, ys = numpy.add.reduceat(points, starts).T / numpy.diff(starts, append=len(points))
        series.append(Series(name, f"{points[-1, 1]:.4g}", tuple(xs.tolist()), tuple(ys.tolist())))
    return Chart(title, tuple(series))


def histograms(title: str, samples: Mapping[str, Sequence[float]]) -> Chart:
    """Makes a chart that counts the finite values of every sample in the same bins."""
    finite = {name: list(filter(math.isfinite, values)) or [0.0] for name, values in samples.items()}
    edges = numpy.histogram_bin_edges(numpy.concatenate(list(finite.values())), _BINS)
    series = []
    for name, values in finite.items():
        counts, _ = numpy.histogram(values, edges)
        series.append(Series(name, f"mean {statistics.fmean(values):.3g}", tuple(edges), tuple(counts)))
    return Chart(title, tuple(series), is_histogram=True)


@lru_cache(maxsize=1)  # a run's final report usually has the charts of its last checkpoint
def as_svg(charts: tuple[Chart, ...]) -> tuple[str, ...]:
    """Draws each chart as an <svg> element. Its only text is numbers: the page writes the names."""
    if not charts:
        return ()
    elements = []
    with _new_axes(size=(4, 2)) as axes:  # shared, because making axes costs as much as drawing on them
        axes.set_position((0.14, 0.12, 0.83, 0.8))
        for chart in charts:
            _draw(chart, axes)
            file = io.StringIO()
            axes.figure.savefig(file, format="svg", transparent=True, metadata=_NO_METADATA)
            svg = file.getvalue()
            # Every chart names its groups alike, and a page may not repeat an id.
            elements.append(svg[svg.index("<svg") :].replace("<g id=", "<g class="))
    return tuple(elements)


def plot_loss(history: Sequence[Mapping[str, float]], folder: Path) -> None:
    """Saves the training and evaluation losses as one picture in the folder."""
    from matplotlib.font_manager import get_font_names

    names = dict.fromkeys(name for log in history for name in log if re.fullmatch(r"loss|eval.*_loss", name))
    lines = {name: [(log["step"], log[name]) for log in history if name in log] for name in names}
    fonts = ["DejaVu Sans", *sorted(_CHINESE_FONTS.intersection(get_font_names()))]
    with _new_axes(size=(7, 4)) as axes, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # it is drawn as a box
        _draw(curves("loss", lines), axes)
        axes.set(xlabel="step", ylabel="loss")
        if lines:
            axes.legend(prop={"family": fonts})
        axes.figure.savefig(folder / PLOT, dpi=100, bbox_inches="tight")


@contextmanager
def _new_axes(size: tuple[float, float]) -> Iterator[Any]:
    """Yields axes in llmtune's style. The caller's matplotlib settings hold again after the block."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):
        yield Figure(figsize=size).subplots()


def _draw(chart: Chart, axes: Any) -> None:
    """Replaces what the axes show with this chart."""
    for artist in (*axes.lines, *axes.patches):
        artist.remove()
    axes.relim()
    for index, series in enumerate(chart.series):
        look = {"color": COLOURS[index % len(COLOURS)], "label": series.name, "gid": "series"}
        if chart.is_histogram:
            axes.stairs(series.ys, series.xs, fill=True, alpha=0.5, **look)
        else:
            axes.plot(series.xs, series.ys, marker="." if len(series.xs) <= _MOST_MARKED else "", **look)
    # Steps and counts are whole numbers.
    axes.locator_params("x", nbins=5, integer=not chart.is_histogram, min_n_ticks=1)
    axes.locator_params("y", nbins=5, integer=chart.is_histogram)
