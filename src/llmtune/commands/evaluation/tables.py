"""Lays out an evaluation's results for the terminal."""

from collections.abc import Mapping, Sequence

from llmtune.core.text import table
from llmtune.result import CONFIDENCE, EvalResult

Confusion = Mapping[str, Mapping[str, int]]

_INTERVAL = f"{CONFIDENCE:.0%} interval"
_MOST_CLASSES, _WIDEST, _CONFUSIONS_SHOWN = 10, 120, 5


def describe(result: EvalResult, names: Sequence[str]) -> str:
    heading = [f"{result.task}, {result.count:,} items", result.model]
    values = {name: f"{result.metrics[name]:.4f}" for name in names}
    tables = []
    for other in result.compared:
        rows = ([name, value, *_compared(name, other)] for name, value in values.items())
        tables.append(table([*heading, other.model, "difference", _INTERVAL], rows))
    if not tables:
        rows = ([name, value, _span(result.intervals.get(name), ".4f")] for name, value in values.items())
        tables.append(table([*heading, _INTERVAL], rows))
    tables += [_confusion(name, confusion) for name, confusion in result.confusion.items()]
    models = (model for model in (result, *result.compared) if model.overlap)
    tables.append("\n".join(f"{model.model} was trained on {model.overlap}." for model in models))
    return "\n\n".join(filter(None, tables))


def classes_of(confusion: Confusion) -> list[str]:
    return list(dict.fromkeys([*confusion, *sorted(name for row in confusion.values() for name in row)]))


def commonest_confusions(confusion: Confusion) -> list[tuple[str, str, int]]:
    cells = ((expected, *cell) for expected, row in confusion.items() for cell in row.items())
    return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])


def _compared(name: str, other: EvalResult) -> list[str]:
    if not (found := other.differences.get(name)):
        return []
    return [f"{other.metrics[name]:.4f}", f"{found.value:+.4f}", _span(found.interval, "+.4f")]


def _span(interval: tuple[float, float] | None, form: str) -> str:
    return f"{interval[0]:{form}} to {interval[1]:{form}}" if interval else "none"


def _confusion(name: str, confusion: Confusion) -> str:
    """Shows the whole table if it is small, and otherwise its largest mistakes."""
    classes = classes_of(confusion)
    if len(classes) <= _MOST_CLASSES:
        rows = ([label, *(str(row.get(other, 0)) for other in classes)] for label, row in confusion.items())
        matrix = table([f"{name}: reference \\ output", *classes], rows)
        if max(map(len, matrix.splitlines())) <= _WIDEST:
            return matrix
    mistakes = [list(map(str, cell)) for cell in commonest_confusions(confusion)[:_CONFUSIONS_SHOWN]]
    return table([f"{name}: most often confused", "output", "items"], mistakes) if mistakes else ""
