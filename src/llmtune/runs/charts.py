"""Lays curves and histograms out as coordinates, which the report's template draws."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy

LEFT, RIGHT, TOP, BOTTOM = 58, 388, 10, 176  # of the plotted area, in a picture of 400 by 200
_MOST_POINTS, _MOST_MARKED, _BINS, _TICKS = 400, 30, 24, 4

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]
    is_marked: bool  # has few enough points to show each
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_filled: bool


def curves(title: str, lines: Mapping[str, Sequence[Point]]) -> Chart:
    last = {name: f"{points[-1][1]:.4g}" for name, points in lines.items()}
    return _chart(title, {name: _thinned(points) for name, points in lines.items()}, last, is_filled=False)


def histograms(title: str, samples: Mapping[str, Sequence[float]]) -> Chart:
    finite = {
        name: [value for value in values if math.isfinite(value)] or [0.0] for name, values in samples.items()
    }
    edges = numpy.histogram_bin_edges(numpy.concatenate(list(finite.values())), _BINS)
    outlines = {}
    for name, values in finite.items():
        heights = [0, *numpy.histogram(values, edges)[0].repeat(2).tolist(), 0]
        outlines[name] = list(zip(edges.repeat(2).tolist(), heights, strict=True))
    means = {name: f"mean {statistics.fmean(values):.3g}" for name, values in finite.items()}
    return _chart(title, outlines, means, is_filled=True)


def _chart(
    title: str, lines: Mapping[str, Sequence[Point]], last: Mapping[str, str], is_filled: bool
) -> Chart:
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    across, up = _Axis(xs, LEFT, RIGHT, is_whole=not is_filled), _Axis(ys, BOTTOM, TOP, is_whole=is_filled)
    series = [
        Series(
            name, [(across.place(x), up.place(y)) for x, y in points], len(points) <= _MOST_MARKED, last[name]
        )
        for name, points in lines.items()
    ]
    return Chart(title, series, across.ticks(), up.ticks(), is_filled)


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Means of neighbours, so that a long run makes no large file."""
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (numpy.mean(points[start : start + size], axis=0) for start in range(0, len(points), size))
    return [(float(x), float(y)) for x, y in parts]


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float, is_whole: bool) -> None:
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
            room = 1 if is_whole else abs(low) / 2 if abs(low) > 1e-12 else 1
            low, high = low - room, high + room
        self._low, self._high, self._start, self._end = low, high, start, end
        rough = max((high - low) / _TICKS, is_whole)
        unit = 10.0 ** math.floor(math.log10(rough))
        self._step = unit * min((1, 2, 5, 10), key=lambda factor: abs(math.log(factor * unit / rough)))

    def place(self, value: float) -> float:
        return round(
            self._start + (value - self._low) / (self._high - self._low) * (self._end - self._start), 1
        )

    def ticks(self) -> list[tuple[float, str]]:
        counts = range(math.ceil(self._low / self._step), math.floor(self._high / self._step) + 1)
        return [(self.place(count * self._step), f"{count * self._step:.6g}") for count in counts]
