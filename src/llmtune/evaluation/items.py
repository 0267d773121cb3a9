"""Computes a test's metrics from its items, and confidence intervals for a difference between two models."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

Summary = Callable[[Mapping[str, float]], dict[str, float]]  # metrics, from the items' sums and `count`

CONFIDENCE, _RESAMPLES = 0.95, 2000
_BATCH = 20  # resamples that are in memory at once


@dataclass(frozen=True)
class Item:
    key: str  # the same for the same question, whichever model is asked
    sums: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)  # for the output file
    groups: tuple[str, ...] = ("",)  # the groups that it counts in; "" is the whole test


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for each in parts:
        for name, value in {**each, "count": 1}.items():
            sums[name] += value
    return dict(sums)


def metrics(items: Sequence[Item], summary: Summary) -> dict[str, float]:
    return {
        _named(group, name): value
        for group, members in _by_group(items).items()
        for name, value in summary(add_up(item.sums for item in members)).items()
    }


def intervals(
    items: Sequence[Item], others: Sequence[Item], summary: Summary
) -> dict[str, tuple[float, float]]:
    """Returns a confidence interval for each metric of one model minus that of the other."""
    by_key = {item.key: item for item in others}
    return {
        _named(group, name): interval
        for group, members in _by_group(items).items()
        for name, interval in _bootstrap(members, [by_key[item.key] for item in members], summary).items()
    }


def _bootstrap(
    items: Sequence[Item], others: Sequence[Item], summary: Summary
) -> dict[str, tuple[float, float]]:
    """Runs a percentile bootstrap. It resamples indices into both lists, which keeps their items paired."""
    from scipy.stats import bootstrap  # type: ignore[import-untyped]

    names = [name for name in items[0].sums if name in others[0].sums]
    values = numpy.array(  # [2, items, names]
        [[[item.sums[name] for name in names] for item in side] for side in (items, others)], dtype=float
    )

    def differences(indices: numpy.ndarray) -> dict[str, float]:
        sums = numpy.bincount(indices, minlength=len(items)) @ values  # far faster than gathering the items
        own, other = (
            summary(dict(zip(names, side, strict=True), count=len(items))) for side in sums.tolist()
        )
        return {name: own[name] - other[name] for name in own}

    indices = numpy.arange(len(items))
    observed = differences(indices)
    if len(items) == 1 or not observed:  # there is nothing to resample, which scipy refuses
        return {name: (difference, difference) for name, difference in observed.items()}
    lows, highs = bootstrap(
        [indices],
        lambda drawn: list(differences(drawn).values()),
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
