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
        own = ([*row, _span(result.intervals.get(name), ".4f")] for name, row in rows.items())
        tables = [aligned([[*heading, _INTERVAL], *own])]
    return "\n\n".join([*tables, *filter(None, (_confusion(*each) for each in result.confusion.items()))])


def classes_of(table: Confusion) -> list[str]:
    return list(dict.fromkeys([*table, *sorted(said for row in table.values() for said in row)]))


def commonest_confusions(table: Confusion) -> list[tuple[str, str, int]]:
    wrong = (
        (meant, said, count) for meant, row in table.items() for said, count in row.items() if said != meant
    )
    return sorted(wrong, key=lambda each: -each[2])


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
        rows = ([meant, *(str(row.get(said, 0)) for said in classes)] for meant, row in table.items())
        whole = aligned([[f"{name}: reference \\ output", *classes], *rows])
        if max(map(len, whole.splitlines())) <= _WIDEST:
            return whole
    wrong = [
        [meant, said, str(count)] for meant, said, count in commonest_confusions(table)[:_CONFUSIONS_SHOWN]
    ]
    return aligned([[f"{name}: most often confused", "output", "items"], *wrong]) if wrong else ""
