"""Tune language models stage by stage. The names below, and those in the manual, are public."""

import importlib
from typing import TYPE_CHECKING, Any

from llmtune.api import check, evaluate, export, list_runs, load, predict, serve, sweep, train
from llmtune.callbacks import Callback, Cancel, ParameterCounts, Status
from llmtune.errors import UsageError
from llmtune.result import (
    CheckResult,
    EvalResult,
    Match,
    Prediction,
    Reply,
    RunSummary,
    Sample,
    Server,
    SweepResult,
    ToolCall,
    TrainResult,
    Trial,
)

if TYPE_CHECKING:
    from llmtune.core.config.declaration import Options
    from llmtune.models.output import Output
    from llmtune.training.loss import Loss
    from llmtune.training.stage import Stage

# These are imported on first use, so that `import llmtune` does not wait for torch.
_LATE = {
    "Loss": "training.loss",
    "Options": "core.config.declaration",
    "Output": "models.output",
    "Stage": "training.stage",
}

__all__ = [
    "Callback",
    "Cancel",
    "CheckResult",
    "EvalResult",
    "Loss",
    "Match",
    "Options",
    "Output",
    "ParameterCounts",
    "Prediction",
    "Reply",
    "RunSummary",
    "Sample",
    "Server",
    "Stage",
    "Status",
    "SweepResult",
    "ToolCall",
    "TrainResult",
    "Trial",
    "UsageError",
    "check",
    "evaluate",
    "export",
    "list_runs",
    "load",
    "predict",
    "serve",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'llmtune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"llmtune.{_LATE[name]}"), name)
