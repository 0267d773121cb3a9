"""Defines what the training loop asks of a stage once its models are loaded: a loss and its metrics."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import datasets
from torch import Tensor

from llmtune.data.examples import Example
from llmtune.models.wrapper import Scores
from llmtune.training.runtime import Runtime

Part = TypeVar("Part", bound=Example)  # the kind of example that the loss sees
Metrics = dict[str, float]


class Loss(NamedTuple):
    """Holds sums over a micro-batch, never means, because only the loop knows the whole step's count."""

    total: Tensor
    sums: dict[str, Tensor]  # for each metric, its sum over the micro-batch's units
    pair_scores: Tensor | None = None  # [pairs, 2], for the report's histograms


class Evaluation(NamedTuple):
    metrics: Metrics
    pair_scores: list[list[float]]


class Objective(ABC, Generic[Part]):
    """An objective defines `units` and `loss`. The other methods suit a fixed data set as they are."""

    stop_reason: str | None = None  # ends the run after this step
    looks_ahead = False

    @abstractmethod
    def units(self, example: Part) -> int:
        """Counts what the loss is a mean over: this example's tokens, say, or its pairs."""

    @abstractmethod
    def loss(self, scores: Scores, examples: Sequence[Part]) -> Loss: ...

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        """Returns what to log, given the means of the loss and of each of its sums."""
        return dict(means)

    def prepare(self, examples: list[Any], runtime: Runtime, step_of_draw: int = 0) -> Sequence[Example]:
        """Returns the examples of a step, which must be the same on every rank.

        This is the place to add a frozen model's scores to the drawn `examples`, or to generate from them.
        """
        return examples

    def look_ahead(self, examples: list[Any], runtime: Runtime) -> None:
        """With `looks_ahead`, sees a draw one step early, unless it starts an epoch."""

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        """Sees the step's means over all ranks, and returns any further metrics to log."""
        return {}

    def evaluate(self, batches: Iterable[list[Any]], runtime: Runtime) -> Evaluation:
        sums, pair_scores = defaultdict[str, float](float), []
        for batch in batches:
            parts: list[Any] = [part for example in self.prepare(batch, runtime) for part in example.parts()]
            for scores, part in zip(runtime.score(runtime.scorer, parts), parts, strict=True):
                loss = self.loss(scores, [part])
                pair_scores += [] if loss.pair_scores is None else loss.pair_scores.tolist()
                sums["units"] += self.units(part)
                for name, value in {"loss": loss.total, **loss.sums}.items():
                    sums[name] += value.item()
        return Evaluation(self.metrics(means_of(sums)), pair_scores)

    def finish(self, metrics: Mapping[str, float], train: datasets.Dataset, runtime: Runtime) -> Metrics:
        """Runs on the final weights before they are saved, and returns any further results."""
        return {}

    def close(self) -> None:
        """Frees what it holds outside this process, however the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold of the objective. Each value is a tensor or JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned."""


def means_of(sums: Mapping[str, float]) -> Metrics:
    return {name: total / sums["units"] for name, total in sums.items() if name != "units"}
