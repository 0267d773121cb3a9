"""Tune language models stage by stage. The names below are the whole public interface."""

from llmtune.api import export, train
from llmtune.callbacks import Callback, Cancel, ParameterCounts, Status
from llmtune.errors import UsageError
from llmtune.result import TrainResult

__all__ = ["Callback", "Cancel", "ParameterCounts", "Status", "TrainResult", "UsageError", "export", "train"]
