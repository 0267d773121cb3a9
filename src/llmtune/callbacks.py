"""Defines how a program watches a run and cancels it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Status = Literal["loading", "preparing data", "loading weights", "training"]


@dataclass(frozen=True)
class ParameterCounts:
    trainable: int
    total: int


class Cancel(Exception):
    """Raise this from any `Callback` method to end the run.

    Before the first step nothing is written. Later, the run stops after the current step and is saved.
    """


class Callback:
    """Override the methods that you need, and pass an instance in `train(callbacks=[...])`."""

    def on_status(self, status: Status) -> None:
        """The run is about to do what `status` says."""

    def on_parameters(self, counts: ParameterCounts) -> None:
        """The model is loaded, and its trainable weights are chosen."""

    def on_log(self, logs: Mapping[str, float]) -> None:
        """The run has logged training or evaluation metrics, with `step` and `max_steps`."""
