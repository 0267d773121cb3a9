"""Defines the Python entry points. Each takes its command's flags as keywords, and imports torch late.

A mistake in a keyword, a file or a record raises `UsageError`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmtune.callbacks import Callback
from llmtune.core import collector
from llmtune.result import CheckResult, EvalResult, Prediction, RunSummary, Server, SweepResult, TrainResult

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from llmtune.commands.inference.loaded import LoadedModel


def train(*, callbacks: Sequence[Callback | TrainerCallback] = (), **settings: Any) -> TrainResult:
    """Runs one stage and saves it in `output_dir`.

    `stage` also takes a subclass of `Stage`.
    `model_name_or_path` (or `model`), `tokenizer`, `dataset` and `eval_dataset` also take objects in memory.
    With `num_processes`, it starts that many processes, and each gets a copy of those objects.
    """
    from llmtune.distributed.torchrun import parent

    if count := parent.processes_to_start(settings):
        return parent.launch(count, train, settings, callbacks)
    with collector.paused():
        from llmtune.core import console
        from llmtune.stages.settings import parse_settings
        from llmtune.training.run import run

    with console.showing_notices():
        return run(*parse_settings(settings), callbacks)


def check(
    *,
    dump: str | os.PathLike[str] | None = None,
    trial: bool = False,
    gpus: str | None = None,
    **settings: Any,
) -> CheckResult:
    """Prepares the data as `train` would, and describes the run without loading weights."""
    from llmtune.commands.check.check import run
    from llmtune.core import console
    from llmtune.stages.settings import parse_settings

    with console.showing_notices():
        return run(*parse_settings(settings), os.fspath(dump) if dump else None, trial, gpus)


def sweep(
    *, vary: Any = None, num_trials: int | None = None, prune: bool = True, **settings: Any
) -> SweepResult:
    """Trains a run in `output_dir` for each choice of the settings in `vary`, and ranks them.

    `vary` maps a setting's name to a list of values, or to a range such as "1e-5..1e-3".
    Each trial has its own process, which gets a copy of any data and functions in memory.
    """
    from llmtune.commands.sweep.sweep import run

    return run(train, {"vary": vary, "num_trials": num_trials, "prune": prune} | settings)


def load(
    model_name_or_path: str | os.PathLike[str] | None = None, *, base: bool = False, **settings: Any
) -> LoadedModel:
    """Loads a run, a checkpoint, an export or a Hub model, with the flags of `llmtune chat`.

    With `base`, it loads the model that the run started from instead, and gives it the run's prompts.
    """
    from llmtune.commands.inference.loaded import LoadedModel
    from llmtune.core import console

    with console.showing_notices():
        return LoadedModel(_with_model(model_name_or_path, settings), base)


def predict(model_name_or_path: str | os.PathLike[str] | None = None, **settings: Any) -> list[Prediction]:
    """Completes or scores each record of `dataset`, which may be in memory. `output_file` is optional."""
    from llmtune.commands.predict import run
    from llmtune.core import console
    from llmtune.core.config.requests import parse_request

    with console.showing_notices():
        return list(run(parse_request("predict", _with_model(model_name_or_path, settings))))


def evaluate(model_name_or_path: str | os.PathLike[str] | None = None, **settings: Any) -> EvalResult:
    """Evaluates a model on `dataset`, which may be in memory. `metric` also takes Python functions."""
    from llmtune.commands.evaluation.evaluate import run
    from llmtune.core import console
    from llmtune.core.config.requests import parse_request

    with console.showing_notices():
        return run(parse_request("eval", _with_model(model_name_or_path, settings)))


def export(model_name_or_path: str | os.PathLike[str] | None = None, **settings: Any) -> Path:
    """Saves a run as a standalone model or a GGUF file in `export_dir`, and returns that folder."""
    from llmtune.commands.export.export import run
    from llmtune.core import console
    from llmtune.core.config.parse import parse_export_settings

    with console.showing_notices():
        return run(parse_export_settings(_with_model(model_name_or_path, settings)))


@contextmanager
def serve(model_name_or_path: str | os.PathLike[str] | None = None, **settings: Any) -> Iterator[Server]:
    """Serves a model behind an OpenAI-compatible URL, for the length of a `with` block."""
    from llmtune.commands.serve.serve import serving
    from llmtune.core.config.parse import parse_serve_settings

    with serving(parse_serve_settings(_with_model(model_name_or_path, settings))) as (server, _):
        yield server


def list_runs(*folders: str | os.PathLike[str], sort: str | None = None) -> list[RunSummary]:
    """Finds the runs in these folders, at any depth. `sort` names a metric, by which the best comes first."""
    from llmtune.commands.runs import find_runs, sort_runs

    runs = find_runs([Path(folder).expanduser() for folder in folders or ["."]])
    return sort_runs(runs, sort) if sort else runs


def _with_model(model: object, settings: dict[str, Any]) -> dict[str, Any]:
    return settings if model is None else {"model_name_or_path": model, **settings}
