"""Lays out an evaluation's results for the terminal."""

from collections.abc import Mapping, Sequence

from llmtune.core.text import aligned
from llmtune.result import CONFIDENCE, EvalResult

Confusion = Mapping[str, Mapping[str, int]]

_INTERVAL = f"{CONFIDENCE:.0%} interval"
_MOST_CLASSES, _WIDEST, _CONFUSIONS_SHOWN = 10, 120, 5


def describe(result: EvalResult, names: Sequence[str]) -> str:
    heading = [f"{result.task}, {result.count:,} items", result.model]
    rows = {name: [name, f"{result.metrics[name]:.4f}"] for name in names}
    tables = [
        aligned(
            [
                [*heading, other.model, "difference", _INTERVAL],
                *(row + _compared(name, other) for name, row in rows.items()),
            ]
        )
        for other in result.compared
    ]
    if not tables:
        with_intervals = ([*row, _span(result.intervals.get(name), ".4f")] for name, row in rows.items())
        tables = [aligned([[*heading, _INTERVAL], *with_intervals])]
    return "\n\n".join([*tables, *filter(None, (_confusion(*item) for item in result.confusion.items()))])


def classes_of(table: Confusion) -> list[str]:
    return list(dict.fromkeys([*table, *sorted(predicted for row in table.values() for predicted in row)]))


def commonest_confusions(table: Confusion) -> list[tuple[str, str, int]]:
    wrong = (
        (expected, predicted, count)
        for expected, row in table.items()
        for predicted, count in row.items()
        if predicted != expected
    )
    return sorted(wrong, key=lambda cell: -cell[2])


def _compared(name: str, other: EvalResult) -> list[str]:
    if not (found := other.differences.get(name)):
        return []
    return [f"{other.metrics[name]:.4f}", f"{found.value:+.4f}", _span(found.interval, "+.4f")]


def _span(interval: tuple[float, float] | None, form: str) -> str:
    return f"{interval[0]:{form}} to {interval[1]:{form}}" if interval else "none"


def _confusion(name: str, table: Confusion) -> str:
    """Shows the whole table if it is small, and otherwise its largest mistakes."""
    classes = classes_of(table)
    if len(classes) <= _MOST_CLASSES:
        rows = (
            [expected, *(str(row.get(predicted, 0)) for predicted in classes)]
            for expected, row in table.items()
        )
        matrix = aligned([[f"{name}: reference \\ output", *classes], *rows])
        if max(map(len, matrix.splitlines())) <= _WIDEST:
            return matrix
    wrong = [
        [expected, predicted, str(count)]
        for expected, predicted, count in commonest_confusions(table)[:_CONFUSIONS_SHOWN]
    ]
    return aligned([[f"{name}: most often confused", "output", "items"], *wrong]) if wrong else ""
