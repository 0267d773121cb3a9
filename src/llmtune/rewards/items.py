"""Computes a test's metrics from its items, and their confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from llmtune.result import CONFIDENCE

Summary = Callable[[Mapping[str, float]], dict[str, float]]  # metrics, from the items' sums and `count`

_RESAMPLES = 2000
_BATCH = 20  # resamples that are in memory at once


@dataclass(frozen=True)
class Case:
    """Holds what the report shows of an item."""

    prompt: str
    reference: str
    output: str
    score: float  # the lowest failures are shown first
    failure: str | None
    classes: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # see `Grade`


@dataclass(frozen=True)
class Item:
    key: str  # the same for the same question, whichever model is asked
    sums: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)  # for the output file
    groups: tuple[str, ...] = ("",)  # the groups that it counts in; "" is the whole test
    case: Case | None = None

    def as_json(self) -> dict[str, Any]:
        found, case = {"item": self.key, **self.details}, self.case
        if case and case.failure:  # it can then be read without the data
            texts = {"prompt": case.prompt, "reference": case.reference, "prediction": case.output}
            found |= {name: text for name, text in texts.items() if name not in found}
            found["failure"] = case.failure
        return found


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, value in {**part, "count": 1}.items():
            sums[name] += value
    return dict(sums)


def metrics(items: Sequence[Item], summary: Summary) -> dict[str, float]:
    return {
        _named(group, name): value
        for group, members in _by_group(items).items()
        for name, value in summary(add_up(item.sums for item in members)).items()
    }


def intervals(
    items: Sequence[Item], others: Sequence[Item] | None, summary: Summary
) -> dict[str, tuple[float, float]]:
    """Returns a confidence interval for each metric, or for its difference from that of the `others`."""
    by_key = {item.key: item for item in others or ()}
    return {
        _named(group, name): interval
        for group, members in _by_group(items).items()
        for name, interval in _bootstrap(
            [members, [by_key[item.key] for item in members]] if others else [members], summary
        ).items()
    }


def confusion(items: Sequence[Item]) -> dict[str, dict[str, dict[str, int]]]:
    """Counts the items of each confusion table, by the reference's class and then by the completion's."""
    tables: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for case in filter(None, (item.case for item in items)):
        for name, (expected, predicted) in case.classes.items():
            tables[name][expected][predicted] += 1
    return {
        name: {expected: dict(table[expected].most_common()) for expected in sorted(table)}
        for name, table in tables.items()
    }


def _bootstrap(sides: Sequence[Sequence[Item]], summary: Summary) -> dict[str, tuple[float, float]]:
    """Runs a percentile bootstrap. It resamples indices into both sides, which keeps their items paired."""
    from scipy.sparse import csr_array
    from scipy.stats import bootstrap

    count = len(sides[0])

    def summariser(items: Sequence[Item]) -> Callable[[numpy.ndarray], dict[str, float]]:
        names: dict[str, int] = {}
        cells = [
            (names.setdefault(name, len(names)), index, float(value))
            for index, item in enumerate(items)
            for name, value in item.sums.items()
        ]
        rows, columns, values = zip(*cells, strict=True) if cells else ((), (), ())
        matrix = csr_array((values, (rows, columns)), (len(names), count))  # an item has few of the classes
        return lambda times: summary(dict(zip(names, (matrix @ times).tolist(), strict=True), count=count))

    first, *other = map(summariser, sides)

    def statistic(indices: numpy.ndarray) -> dict[str, float]:
        found = first(times := numpy.bincount(indices, minlength=count))
        less = other[0](times) if other else dict.fromkeys(found, 0.0)
        return {name: value - less[name] for name, value in found.items() if name in less}

    observed = statistic(numpy.arange(count))
    if count == 1 or not observed:  # there is nothing to resample, which scipy refuses
        return {name: (value, value) for name, value in observed.items()}
    lows, highs = bootstrap(
        [numpy.arange(count)],
        # A draw may have no item that a metric applies to.
        lambda drawn: list(map((observed | statistic(drawn)).get, observed)),
        n_resamples=_RESAMPLES,
        batch=_BATCH,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    return {name: (float(low), float(high)) for name, low, high in zip(observed, lows, highs, strict=True)}


def _by_group(items: Sequence[Item]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        for group in item.groups:
            groups[group].append(item)
    return groups


def _named(group: str, metric: str) -> str:
    return f"{group}/{metric}" if group else metric
