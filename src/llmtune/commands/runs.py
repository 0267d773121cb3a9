"""Runs `llmtune runs`, which tabulates runs by the settings that differ and by their results."""

import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmtune.core.config.yaml_files import is_run, read_settings
from llmtune.core.file_names import MANIFEST, METRICS, RESULTS
from llmtune.core.text import table
from llmtune.errors import UsageError
from llmtune.result import RunSummary
from llmtune.runs.store import lock, logs
from llmtune.runs.store.outcome import evaluations_of, results_in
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


def tables(runs: Sequence[RunSummary]) -> str:
    """Makes a table for each stage, because stages share few settings and results."""
    by_stage = itertools.groupby(sorted(runs, key=lambda run: run.stage), lambda run: run.stage)
    return "\n\n".join(_table(stage, list(stage_runs)) for stage, stage_runs in by_stage)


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
    )


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Returns each run's value of the settings in which the runs differ."""
    names = dict.fromkeys(name for run in settings for name in run if name not in _OF_ONE_RUN)
    values = {name: [run.get(name) for run in settings] for name in names}
    return {name: column for name, column in values.items() if column.count(column[0]) < len(column)}


def _table(stage: str, runs: list[RunSummary]) -> str:
    columns = {stage: [str(run.path) for run in runs], "status": list(map(_status, runs))}
    columns |= {name: _cells(values) for name, values in differing([run.settings for run in runs]).items()}

    results = [_results(run) for run in runs]
    for name in dict.fromkeys(name for row in results for name in row):
        found = (row.get(name, run.metrics.get(name)) for row, run in zip(results, runs, strict=True))
        columns[name] = ["-" if value is None else f"{value:.4g}" for value in found]
    return table(list(columns), zip(*columns.values(), strict=True))


def _status(run: RunSummary) -> str:
    return run.status if run.status == "finished" else f"{run.status} at {run.step}/{run.max_steps}"


def _results(run: RunSummary) -> dict[str, float]:
    """Picks the first metric of each evaluation, and the run's own first results."""
    evaluated = {
        f"{name}:{key}": value
        for name, metrics in run.evaluations.items()
        for key, value in [*metrics.items()][:1]
    }
    best = run.settings.get("metric_for_best_model")
    first_names = [best, *list(run.metrics)[:_RESULTS_SHOWN], "train_loss"]
    return evaluated | {name: run.metrics[name] for name in first_names if name in run.metrics}


def _cells(values: Sequence[Any]) -> list[str]:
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
