"""Tune language models stage by stage. The names below are the whole public interface."""

from llmtune.api import check, evaluate, export, list_runs, load, predict, serve, train
from llmtune.callbacks import Callback, Cancel, ParameterCounts, Status
from llmtune.errors import UsageError
from llmtune.result import (
    CheckResult,
    EvalResult,
    Prediction,
    Reply,
    RunSummary,
    Sample,
    Server,
    ToolCall,
    TrainResult,
)

__all__ = [
    "Callback",
    "Cancel",
    "CheckResult",
    "EvalResult",
    "ParameterCounts",
    "Prediction",
    "Reply",
    "RunSummary",
    "Sample",
    "Server",
    "Status",
    "ToolCall",
    "TrainResult",
    "UsageError",
    "check",
    "evaluate",
    "export",
    "list_runs",
    "load",
    "predict",
    "serve",
    "train",
]
