"""Runs `llmtune runs`, which tabulates runs by the settings that differ and by their results."""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmtune.core.config.yaml_files import is_run, read_settings
from llmtune.core.file_names import MANIFEST, METRICS, RESULTS
from llmtune.core.text import table
from llmtune.errors import UsageError, did_you_mean
from llmtune.result import RunSummary, Trial
from llmtune.runs.store import lock, logs
from llmtune.runs.store.outcome import costs_in, evaluations_of, is_greater_better, results_in
from llmtune.stages.registry import DEFAULT_STAGE

logger = logging.getLogger(__name__)

_OF_ONE_RUN = {"output_dir", "logging_dir", "cache_dir", "run_name"}
_RESULTS_SHOWN, _WIDEST_CELL, _RECENT_LOGS = 2, 40, 5000


def find_runs(folders: Sequence[Path]) -> list[RunSummary]:
    """Finds the runs at any depth. One that cannot be read is named in a warning."""
    runs = []
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.")
        for path in _candidates(folder):
            try:
                runs += [summarise(path)] if is_run(path) else []
            except (ValueError, KeyError, TypeError, OSError) as error:
                logger.warning("%s is left out: %s", path, error)
    return runs


def sort_runs(runs: Sequence[RunSummary], sort: str) -> list[RunSummary]:
    """Puts the best run first, and those that lack the metric last."""
    if not runs:
        return []
    metric = _metric_named(sort, runs)
    picked_by_it = (run.settings for run in runs if run.settings.get("metric_for_best_model") == metric)
    is_cost = any(metric in run.costs for run in runs) and not metric.endswith("_per_second")
    by_name = is_greater_better(metric) and not is_cost
    greater_is_better = next(picked_by_it, {}).get("greater_is_better", by_name)
    return sorted(runs, key=lambda run: best_first(run.all_metrics.get(metric), greater_is_better))


def best_first(score: float | None, greater_is_better: bool) -> float:
    """Returns the key to sort a score by."""
    if score is None or math.isnan(score):
        return math.inf
    return -score if greater_is_better else score


def tables(runs: Sequence[RunSummary], sort: str | None = None) -> str:
    """Makes a table for each stage, because stages share few settings and results."""
    metric = _metric_named(sort, runs) if sort and runs else None
    by_stage = itertools.groupby(sorted(runs, key=lambda run: run.stage), lambda run: run.stage)
    return "\n\n".join(_table(stage, list(stage_runs), metric) for stage, stage_runs in by_stage)


def _metric_named(name: str, runs: Sequence[RunSummary]) -> str:
    """As in `--metric_for_best_model`, a held-out metric may go without its prefix."""
    known = dict.fromkeys(metric for run in runs for metric in run.all_metrics)
    if metric := next((metric for metric in (f"eval_{name}", name) if metric in known), None):
        return metric
    choices = f" They have: {', '.join(known)}." if known else ""
    raise UsageError(f"--sort {name} is no metric of these runs.{did_you_mean(name, known)}{choices}")


def _candidates(folder: Path) -> Iterator[Path]:
    for parent, children, files in os.walk(folder):
        is_candidate = MANIFEST in files
        children[:] = sorted(
            name for name in children if not name.startswith((".", "checkpoint-") if is_candidate else ".")
        )
        if is_candidate:
            yield Path(parent)


def summarise(path: Path) -> RunSummary:
    settings, log = read_settings(path / MANIFEST), logs.latest_metrics(path / METRICS)
    last: dict[str, Any] = next(log, {"status": "training", "step": 0, "max_steps": 0})
    if (path / RESULTS).exists():
        status, metrics = "finished", logs.read_results(path / RESULTS)
    else:
        status = "killed" if last["status"] == "training" and not lock.is_held(path) else last["status"]
        recent = reversed([last, *itertools.islice(log, _RECENT_LOGS)])
        logged = {
            name: value for entry in recent for name, value in entry.items() if isinstance(value, float)
        }
        metrics = {
            name: logged[name] for name in logged if name.startswith("eval_") or name in ("loss", "reward")
        }
    evaluations = {name: evaluation.metrics for name, evaluation in evaluations_of(path).items()}
    return RunSummary(
        path,
        settings.get("stage", DEFAULT_STAGE),
        status,
        last["step"],
        last["max_steps"],
        settings,
        results_in(metrics),
        evaluations,
        costs_in(metrics),
    )


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Returns each run's value of the settings in which the runs differ."""
    names = dict.fromkeys(name for run in settings for name in run if name not in _OF_ONE_RUN)
    values = {name: [run.get(name) for run in settings] for name in names}
    return {name: column for name, column in values.items() if column.count(column[0]) < len(column)}


def _table(stage: str, runs: list[RunSummary], sorted_by: str | None) -> str:
    columns = {stage: [str(run.path) for run in runs], "status": list(map(status_of, runs))}
    columns |= {name: cells(values) for name, values in differing([run.settings for run in runs]).items()}

    results = [run.all_metrics for run in runs]
    for name in dict.fromkeys([sorted_by, *(name for run in runs for name in _main_metrics(run))]):
        if name and any(name in metrics for metrics in results):
            columns[name] = [f"{metrics[name]:.4g}" if name in metrics else "-" for metrics in results]
    return table(list(columns), zip(*columns.values(), strict=True))


def status_of(run: RunSummary | Trial) -> str:
    is_cut_short = run.status != "finished" or run.step < run.max_steps
    return f"{run.status} at {run.step}/{run.max_steps}" if is_cut_short and run.max_steps else run.status


def _main_metrics(run: RunSummary) -> list[str | None]:
    """Picks the first metric of each evaluation, and the run's own first results."""
    evaluated = [f"{data}:{name}" for data, metrics in run.evaluations.items() for name in [*metrics][:1]]
    best = run.settings.get("metric_for_best_model")
    return [*evaluated, best, *list(run.metrics)[:_RESULTS_SHOWN], "train_loss"]


def cells(values: Sequence[Any]) -> list[str]:
    """Leaves out the start that long values share, such as their folder, so that the difference shows."""
    texts = list(map(_as_text, values))
    present = [text for text, value in zip(texts, values, strict=True) if value is not None]
    if max(map(len, texts)) > _WIDEST_CELL:
        start = os.path.commonprefix([*present, *(text[:-1] for text in present)])  # noqa: RUF071 (of texts)
        cut = max(start.rfind(os.sep), start.rfind(" ")) if len(set(present)) > 1 else start.rfind(os.sep)
        texts = [f"...{text[cut:]}" if cut > 0 and text in present else text for text in texts]
    return [text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..." for text in texts]


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={item}" if key else item for key, item in value.items()]
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, str):
        return " ".join(value.split())
    return "-" if value is None else json.dumps(value, default=str)
