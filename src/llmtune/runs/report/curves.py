"""Gathers a run's logs into a chart for each metric."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llmtune.runs.report import charts

# A numbered reward is charted under its name.
_NOT_CHARTED = re.compile(r"(step|^max_steps|epoch|runtime|(samples|steps)_per_second|input_tokens_seen)$")
TRAINING = "training"


class Curves:
    """Logs may be added as they come."""

    def __init__(self, history: Iterable[Mapping[str, Any]] = ()) -> None:
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # a step, its value, ...
        self.add(history)

    def add(self, history: Iterable[Mapping[str, Any]]) -> None:
        for log in (log for log in history if "train_loss" not in log):  # that one sums up the run
            for key, value in log.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    self._points[key].extend((log["step"], value))

    def charts(self, first: Sequence[str]) -> list[charts.Chart]:
        """Each chart has a line for training and one for each evaluation set."""
        # Every evaluation logs its runtime, which gives away the set's prefix.
        timed = (key.removesuffix("_runtime") for key in self._points if re.match(r"eval.*_runtime$", key))
        prefixes = sorted(timed, key=len, reverse=True)
        found: dict[str, dict[str, array[float]]] = defaultdict(dict)
        for key, points in self._points.items():
            prefix = next((prefix for prefix in prefixes if key.startswith(f"{prefix}_")), "")
            if not _NOT_CHARTED.search(metric := key.removeprefix(f"{prefix}_")):
                line = f"evaluation {prefix.removeprefix('eval')[1:]}".strip() if prefix else TRAINING
                found[metric][line] = points
        return [
            charts.curves(
                metric.replace("_", " "),
                dict(sorted(found[metric].items(), key=lambda line: line[0] != TRAINING)),
            )
            for metric in dict.fromkeys([*first, "loss", "learning_rate", *found])
            if metric in found
        ]
