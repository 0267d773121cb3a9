"""A test's items, their figures, and paired confidence intervals for a difference between two models."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

Summary = Callable[[Mapping[str, float]], dict[str, float]]  # figures, from the sums of tallies and `count`

CONFIDENCE, _RESAMPLES = 0.95, 2000


@dataclass(frozen=True)
class Item:
    key: str  # the same for the same question, whichever model answers it
    tallies: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)  # for the reader
    groups: tuple[str, ...] = ("",)  # those that it counts in; "" is the whole test


def add_up(tallies: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for each in tallies:
        for name, value in {**each, "count": 1}.items():
            sums[name] += value
    return dict(sums)


def figures(items: Sequence[Item], summary: Summary) -> dict[str, float]:
    return {
        _named(group, name): value
        for group, members in _by_group(items).items()
        for name, value in summary(add_up(item.tallies for item in members)).items()
    }


def intervals(
    items: Sequence[Item], others: Sequence[Item], summary: Summary
) -> dict[str, tuple[float, float]]:
    """Of each figure less the other model's, by the percentile bootstrap. A draw takes an item from both."""
    found, by_key = {}, {item.key: item for item in others}
    for group, members in _by_group(items).items():
        names = [name for name in members[0].tallies if name in by_key[members[0].key].tallies]
        tallies = numpy.array(  # [2, items, names]
            [
                [[item.tallies[name] for name in names] for item in side]
                for side in (members, [by_key[item.key] for item in members])
            ],
            dtype=float,
        )
        generator, count, differences = numpy.random.default_rng(0), len(members), defaultdict(list)
        for _ in range(_RESAMPLES):
            times = numpy.bincount(generator.integers(count, size=count), minlength=count)
            own, other = (
                summary(dict(zip(names, sums, strict=True), count=count))
                for sums in (times @ tallies).tolist()
            )
            for name in own:
                differences[name].append(own[name] - other[name])
        for name, drawn in differences.items():
            low, high = numpy.quantile(drawn, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
            found[_named(group, name)] = float(low), float(high)
    return found


def _by_group(items: Sequence[Item]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        for group in item.groups:
            groups[group].append(item)
    return groups


def _named(group: str, figure: str) -> str:
    return f"{group}/{figure}" if group else figure
