"""Watches a run's metrics for trouble, and warns of each once."""

import logging
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger(__name__)

Means = Mapping[str, float]
_STEPS, _ROLLOUTS = 10, 3  # a window has at least so many of each, since one step's metrics are noisy


@dataclass(frozen=True)
class AlertRule:
    metric: str
    holds: Callable[[Means, Means], bool]  # given the means over the run's first window and over its latest
    advice: str
    is_late: bool = False  # it tells nothing before half of the run
    is_grave: bool = False  # if it held throughout, the run has learned nothing


class Alerts:
    def __init__(
        self, rules: Sequence[AlertRule], max_steps: int, updates_per_rollout: int, saved: Mapping[str, Any]
    ) -> None:
        """`saved` is a resumed `state_dict`."""
        self._rules, self._max_steps, self._size = (
            rules,
            max_steps,
            max(_STEPS, _ROLLOUTS * updates_per_rollout),
        )
        self._first: list[Means] = saved.get("first", [])
        self._latest = deque[Means](saved.get("latest", []), maxlen=min(self._size, max_steps))
        self._cleared: set[str] = set(saved.get("cleared", []))
        self.warnings: dict[str, str] = saved.get("warnings", {})  # by metric

    def state_dict(self) -> dict[str, Any]:
        windows = {"first": self._first, "latest": list(self._latest)}
        return windows | {"cleared": sorted(self._cleared), "warnings": self.warnings}

    def see(self, step: int, metrics: Means) -> None:
        if not self._rules:
            return
        self._latest.append(metrics)
        if len(self._first) < self._size:
            self._first.append(metrics)
        if len(self._latest) != self._latest.maxlen:
            return
        first, latest = _means(self._first), _means(self._latest)
        for rule in self._rules:
            if rule.is_late and step < max(self._max_steps / 2, 3 * self._size):
                continue
            with suppress(KeyError):  # these settings do not log the metric
                if not rule.holds(first, latest):
                    self._cleared.add(rule.metric)
                elif rule.metric not in self.warnings:
                    began = f", and began at {first[rule.metric]:.3g}" if step >= 2 * self._size else ""
                    self.warnings[rule.metric] = (
                        f"At step {step}, {rule.metric} is {latest[rule.metric]:.3g}{began}. {rule.advice}"
                    )
                    logger.warning("%s", self.warnings[rule.metric])

    @property
    def grave_warning(self) -> str | None:
        grave = (rule.metric for rule in self._rules if rule.is_grave and rule.metric not in self._cleared)
        return next(filter(None, map(self.warnings.get, grave)), None)


def _means(steps: Sequence[Means]) -> dict[str, float]:
    names = {name for metrics in steps for name in metrics}
    return {name: statistics.fmean(step[name] for step in steps if name in step) for name in names}
