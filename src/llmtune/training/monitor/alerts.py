"""Watches a run's metrics for signs that it is going wrong, and warns of each once."""

import logging
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger(__name__)

Means = Mapping[str, float]
_STEPS, _DRAWS = 10, 3  # a window has at least so many of each, since one step's metrics are noisy


@dataclass(frozen=True)
class Sign:
    metric: str
    holds: Callable[[Means, Means], bool]  # given the means over the run's first window and over its latest
    advice: str
    is_late: bool = False  # it tells nothing before half of the run
    is_grave: bool = False  # if it held throughout, the run has learned nothing


class Lookout:
    def __init__(
        self, signs: Sequence[Sign], max_steps: int, steps_per_draw: int, saved: Mapping[str, Any]
    ) -> None:
        """`saved` is a resumed `state_dict`."""
        self._signs, self._max_steps, self._size = signs, max_steps, max(_STEPS, _DRAWS * steps_per_draw)
        self._first: list[Means] = saved.get("first", [])
        self._latest = deque[Means](saved.get("latest", []), maxlen=min(self._size, max_steps))
        self._cleared: set[str] = set(saved.get("cleared", []))
        self.warnings: dict[str, str] = saved.get("warnings", {})  # by metric

    def state_dict(self) -> dict[str, Any]:
        windows = {"first": self._first, "latest": list(self._latest)}
        return windows | {"cleared": sorted(self._cleared), "warnings": self.warnings}

    def see(self, step: int, metrics: Means) -> None:
        if not self._signs:
            return
        self._latest.append(metrics)
        if len(self._first) < self._size:
            self._first.append(metrics)
        if len(self._latest) != self._latest.maxlen:
            return
        first, latest = _means(self._first), _means(self._latest)
        for sign in self._signs:
            if sign.is_late and step < max(self._max_steps / 2, 3 * self._size):
                continue
            with suppress(KeyError):  # these settings do not log the metric
                if not sign.holds(first, latest):
                    self._cleared.add(sign.metric)
                elif sign.metric not in self.warnings:
                    began = f", and began at {first[sign.metric]:.3g}" if step >= 2 * self._size else ""
                    self.warnings[sign.metric] = (
                        f"At step {step}, {sign.metric} is {latest[sign.metric]:.3g}{began}. {sign.advice}"
                    )
                    logger.warning("%s", self.warnings[sign.metric])

    @property
    def grave_warning(self) -> str | None:
        grave = (sign.metric for sign in self._signs if sign.is_grave and sign.metric not in self._cleared)
        return next(filter(None, map(self.warnings.get, grave)), None)


def _means(steps: Sequence[Means]) -> dict[str, float]:
    names = {name for metrics in steps for name in metrics}
    return {name: statistics.fmean(each[name] for each in steps if name in each) for name in names}
