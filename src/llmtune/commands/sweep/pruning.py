"""Cancels a trial once the median rule of Optuna finds it poor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optuna.pruners import MedianPruner
from optuna.trial import create_trial

from llmtune.callbacks import Callback, Cancel
from llmtune.commands.runs import best_first
from llmtune.commands.sweep.space import study_of
from llmtune.core.file_names import METRICS, RESULTS
from llmtune.runs.store import logs

_FEWEST_PEERS = 3  # finished trials that were evaluated at the same point
_WARMUP_PERCENT = 30


class Pruning(Callback):
    """Cancels a trial whose best so far is worse than the median of the finished ones at the same point."""

    def __init__(self, run: Path, metric: str, greater_is_better: bool) -> None:
        self._run, self._metric, self._greater_is_better = run, metric, greater_is_better

    def on_log(self, logs: Mapping[str, Any]) -> None:
        if self._metric not in logs:
            return
        finished = (results.parent for results in self._run.parent.glob(f"trial-*/{RESULTS}"))
        peers = [create_trial(value=0, intermediate_values=self._curve(run)) for run in finished]
        pruner = MedianPruner(_FEWEST_PEERS, _WARMUP_PERCENT, n_min_trials=_FEWEST_PEERS)
        trial = create_trial(value=0, intermediate_values=self._curve(self._run))
        if pruner.prune(study_of(peers), trial):
            raise Cancel

    def _curve(self, run: Path) -> dict[int, float]:
        """Goes by the percentage of the run, since trials may differ in their number of steps."""
        curve = {}
        for entry in logs.read(run / METRICS):
            if entry["status"] == "training" and self._metric in entry:
                percent = round(100 * entry["step"] / entry["max_steps"])
                curve[percent] = best_first(entry[self._metric], self._greater_is_better)
        return curve
