"""Defines what a stage's loss returns, and adds those up over micro-batches and ranks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from llmtune.data.examples import Example
from llmtune.distributed.engine import Engine
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError
from llmtune.models.output import Output

Metrics = dict[str, float]

_RECORDS_NAMED = 32
_RESERVED = ("objective", "count", "loss")


@dataclass(frozen=True)
class Loss:
    """Holds sums over a micro-batch, never means, because only the trainer knows the whole step's count.

    Each of the `metrics` is divided by that count too, and is logged.
    """

    value: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    pair_scores: Tensor | None = None  # [pairs, 2], for the report's histograms

    def __post_init__(self) -> None:
        for name, total in {"the loss": self.value, **self.metrics}.items():
            if name in _RESERVED:
                raise UsageError(f"A stage's metric cannot be called {name}.")
            if not isinstance(total, Tensor) or total.ndim:
                raise UsageError(f"A stage must give {name} as a tensor with one number: its .sum().")


class Evaluation(NamedTuple):
    metrics: Metrics
    pair_scores: Sequence[list[float]] = ()
    jackknife: Mapping[str, list[float]] = {}  # from `Trainer.jackknife`
    by_batch: Sequence[Sequence[Any]] = ()  # the results of each batch,
    summarise: Callable[[list[Any]], Metrics] = dict  # and what turns any of those into metrics

    def with_sets(self, spans: Mapping[str, slice], batches: int) -> "Evaluation":
        """Adds the loss, or else the reward, of each set. A span says which of the batches are that set's."""
        metrics, metric = dict(self.metrics), "loss" if "loss" in self.metrics else "reward"
        for name, span in spans.items() if len(self.by_batch) == batches else ():
            of_set = self.summarise([result for results in self.by_batch[span] for result in results])
            label = f"{name}_set" if f"{name}_{metric}" in self.metrics else name  # as sft_loss may be
            metrics[f"{label}_{metric}"] = of_set[metric]
        return self._replace(metrics=metrics)


class LossSums:
    """The sums stay on the device until they are read, so that adding a micro-batch needs no wait."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums: list[Tensor] = []  # for each micro-batch, in the order of the names
        self._outputs: list[tuple[Sequence[Example], Output, Tensor]] = []
        self.scores: list[Tensor] = []

    def add(
        self,
        examples: Sequence[Example],
        output: Output,
        loss: Loss,
        count: int,
        objective: Tensor,
        is_filler: bool = False,
    ) -> None:
        """`objective` is this micro-batch's part of what the step minimises, with any router loss."""
        counted = objective.new_full((), count, dtype=torch.float32)  # unlike a copy, this needs no wait
        sums = {"objective": objective, "count": counted, "loss": loss.value, **loss.metrics}
        if self.names and self.names != list(sums):
            raise UsageError("A stage's loss must give the same metrics for every micro-batch.")
        self.names = list(sums)
        stacked = torch.stack([total.detach().float() for total in sums.values()])
        self.sums.append(stacked * 0 if is_filler else stacked)
        if not is_filler:
            self._outputs.append((examples, output, stacked[0]))
            self.scores += [] if loss.pair_scores is None else [loss.pair_scores.detach()]

    def all_reduce(self) -> None:
        self.sums = [mesh.all_reduce_sum(torch.stack(self.sums).sum(0))]

    def on_host(self) -> "LossSums":
        """Moves the sums to the CPU, so that they can be sent to other ranks."""
        self.sums, self._outputs = [sums.cpu().double() for sums in self.sums], []
        self.scores = [scores.cpu() for scores in self.scores]
        return self

    @classmethod
    def joined(cls, parts: Iterable["LossSums"]) -> "LossSums":
        total = cls()
        for part in parts:
            total.names = part.names or total.names
            total.sums += part.sums
            total.scores += part.scores
        return total

    @property
    def objective(self) -> Tensor:
        return torch.stack(self.sums).sum(0)[0]

    def totals(self) -> Metrics:
        """Returns the count, and the sums of the loss and of its metrics."""
        return dict(zip(self.names[1:], torch.stack(self.sums).sum(0).tolist()[1:], strict=True))

    def means(self) -> Metrics:
        return means_of(self.totals())

    def pair_scores(self) -> list[list[float]]:
        return [pair for scores in self.scores for pair in scores.tolist()]

    def assert_finite(
        self, batch: Sequence[Example], grad_norm: Tensor | float | None, engine: Engine[Any], step: int
    ) -> None:
        """Stops the run, because going on would replace good checkpoints with ruined weights."""

        def stop(what: str, indices: Iterable[int]) -> NoReturn:
            numbers = [str(index + 1) for index in sorted(set(indices))]
            named = ", ".join(numbers[:_RECORDS_NAMED]) + (", ..." if len(numbers) > _RECORDS_NAMED else "")
            remedy = "use --bf16 or --fp16 false" if engine.args.fp16 else "check the model's weights"
            raise UsageError(
                f"The {what} is not finite at step {step}, on records {named} (counted from 1). The run "
                "stops, and its checkpoints stay as they are. Check those records, lower --learning_rate, or "
                f"{remedy}."
            )

        if not math.isfinite(self.objective):
            suspects = [index for indices in mesh.gather(self._suspects) for index in indices]
            stop("loss", suspects or (example.index for example in batch))
        # fp16 skips a step that overflows, and lowers its scale. DeepSpeed skips one, or gives a norm of -1.
        if not engine.args.fp16 and (engine.has_skipped or not 0 <= float(grad_norm or 0) < math.inf):
            stop("gradient", (example.index for example in batch))

    def _suspects(self) -> list[int]:
        """Lists the records whose outputs are not finite, or else all of a micro-batch whose loss is not."""
        indices = []
        for examples, output, objective in self._outputs:
            if not objective.isfinite():
                parts = zip(examples, output.by_example(examples), strict=True)
                broken = [example for example, part in parts if not part.is_finite()]
                indices += [example.index for example in broken or examples]
        return indices


def means_of(totals: Mapping[str, float]) -> Metrics:
    return {name: total / totals["count"] for name, total in totals.items() if name != "count"}
