"""Reads a sweep's folder, ranks its trials and tests the winner's lead. It needs neither torch nor Optuna."""

import json
import math
import shlex
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from llmtune.commands.runs import best_first, cells, status_of, summarise
from llmtune.core import atomic
from llmtune.core.config.yaml_files import is_run, read_mapping
from llmtune.core.file_names import JACKKNIFE, SWEEP
from llmtune.core.text import table
from llmtune.errors import UsageError
from llmtune.result import CONFIDENCE, Difference, SweepResult, Trial

_FEWEST_EXAMPLES = 10  # with fewer, the estimate of the noise is itself mostly noise


class TrialRecord(BaseModel):
    values: dict[str, Any]
    error: str | None = None


class SweepRecord(BaseModel):
    """Holds what the trials' runs cannot say themselves."""

    metric: str
    greater_is_better: bool
    baseline: dict[str, Any]  # a value of each varied setting
    identity: dict[str, Any]  # of the run with those values, which a command must match to continue
    trials: list[TrialRecord] = []

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        try:
            return cls.model_validate(read_mapping(folder / SWEEP))
        except ValidationError:
            raise UsageError(f"{folder / SWEEP} is damaged.") from None

    def write(self, folder: Path) -> None:
        with atomic.saving(folder):
            atomic.write(folder / SWEEP, self.model_dump_json(indent=2) + "\n")

    def read_trials(self, folder: Path) -> list[Trial]:
        """Returns the trials in the order in which they began."""
        return [self.read_trial(folder, index) for index in range(len(self.trials))]

    def read_trial(self, folder: Path, index: int) -> Trial:
        path, record = folder / f"trial-{index + 1}", self.trials[index]
        trial = Trial(path, record.values, "waiting")
        if is_run(path):
            run = summarise(path)
            status = "pruned" if run.status == "cancelled" else run.status
            value = run.all_metrics.get(self.metric, math.nan)
            score = value if math.isfinite(value) else None
            trial = Trial(path, record.values, status, run.step, run.max_steps, score)
        has_failed = record.error and trial.status != "finished"
        return replace(trial, status="failed", error=record.error) if has_failed else trial


def read_sweep(folder: Path) -> SweepResult:
    record = SweepRecord.read(folder)
    trials = sorted(
        record.read_trials(folder),
        key=lambda trial: (trial.status != "finished", best_first(trial.score, record.greater_is_better)),
    )
    sweep = SweepResult(folder, record.metric, record.greater_is_better, trials)
    return replace(sweep, trials=[replace(trial, behind=_behind(trial, sweep)) for trial in trials])


def as_table(sweep: SweepResult) -> str:
    columns = as_columns(sweep)
    return table(list(columns), zip(*columns.values(), strict=True))


def as_columns(sweep: SweepResult) -> dict[str, list[str]]:
    trials = sweep.trials
    columns = {"trial": [trial.path.name for trial in trials], "status": list(map(status_of, trials))}
    columns |= {name: cells([trial.values[name] for trial in trials]) for name in trials[0].values}
    columns[sweep.metric] = ["-" if trial.score is None else f"{trial.score:.4g}" for trial in trials]
    columns["behind"] = [_with_margin(trial.behind) if trial.behind else "" for trial in trials]
    columns[""] = list(map(_remark, trials))
    return columns


def verdict(sweep: SweepResult) -> str:
    """Names the winner, and says whether its lead is within the noise."""
    if not (winner := sweep.winner):
        return "No trial has finished."
    sentence = f"The winner is {winner.path}, with {sweep.metric} {winner.score:.4g} at {as_flags(winner)}."
    gaps = [trial.behind for trial in sweep.trials if trial.behind]
    if not gaps:
        return sentence
    if not all(gap.interval for gap in gaps):
        return f"{sentence}\nIts lead may be noise. A test of it needs {_FEWEST_EXAMPLES} held-out examples."
    tied = ", ".join(trial.path.name for trial in sweep.trials if trial.is_within_noise)
    lead = f"over {tied} is within" if tied else "over every finished trial is beyond"
    return (
        f"{sentence}\nIts lead {lead} the noise of the held-out set, by a paired jackknife at "
        f"{CONFIDENCE:.0%}. Another --seed adds noise that this does not count."
    )


def as_flags(trial: Trial) -> str:
    """Writes the trial's values so that they can be pasted into a command."""
    texts = (value if isinstance(value, str) else json.dumps(value) for value in trial.values.values())
    return " ".join(f"--{name} {shlex.quote(text)}" for name, text in zip(trial.values, texts, strict=True))


def _behind(trial: Trial, sweep: SweepResult) -> Difference | None:
    """Compares a finished trial with the winner, by a paired delete-a-group jackknife.

    Both runs have the metric with each of the same n folds of the held-out set left out. With d_i the
    difference of the two without fold i, the variance of the lead is (n - 1) / n sum (d_i - mean d)^2, with
    n - 1 degrees of freedom (Kott, 2001). The winner was picked from all the trials, so Bonferroni's
    correction divides the error rate among its rivals.
    """
    from scipy.special import stdtrit

    winner = sweep.winner
    if not winner or winner.score is None or trial is winner:
        return None
    if trial.status != "finished" or trial.score is None:
        return None
    lead = abs(winner.score - trial.score)
    ours, theirs = (_jackknife(run.path).get(sweep.metric, []) for run in (winner, trial))
    count = len(ours)
    if count < _FEWEST_EXAMPLES or len(theirs) != count or not math.isfinite(sum(ours + theirs)):
        return Difference(lead, None)
    differences = [first - second for first, second in zip(ours, theirs, strict=True)]
    standard_error = math.sqrt((count - 1) * statistics.pvariance(differences))
    rivals = sum(other.score is not None for other in sweep.trials) - 1
    margin = float(stdtrit(count - 1, 1 - (1 - CONFIDENCE) / (2 * rivals))) * standard_error
    return Difference(lead, (lead - margin, lead + margin))


def _jackknife(run: Path) -> dict[str, list[float]]:
    return read_mapping(run / JACKKNIFE) if (run / JACKKNIFE).exists() else {}


def _remark(trial: Trial) -> str:
    if trial.behind and not trial.behind.interval:
        return "not tested"
    return "within the noise" if trial.is_within_noise else ""


def _with_margin(gap: Difference) -> str:
    return f"{gap.value:.3g}" + (f" +/- {gap.interval[1] - gap.value:.2g}" if gap.interval else "")
