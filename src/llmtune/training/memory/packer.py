"""Divides a rank's share of a step into micro-batches, and retries with smaller ones if memory runs out."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from fractions import Fraction
from typing import NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from llmtune.core import out_of_memory
from llmtune.data.batches import MicroBatch
from llmtune.data.examples import Example
from llmtune.distributed import mesh
from llmtune.distributed.engine import Engine
from llmtune.models.wrapper import Scorer, Scores
from llmtune.training.loss import Loss
from llmtune.training.runtime import Runtime

logger = logging.getLogger(__name__)


class Pass(NamedTuple):
    """Holds what is kept of one forward and backward pass. It stays on the device until the step ends."""

    examples: list[Example]
    tokens: int
    scores: Scores
    sums: dict[str, Tensor]  # the first is the pass's part of the step's loss
    pair_scores: Tensor | None

    @classmethod
    def of(
        cls,
        examples: list[Example],
        batch: MicroBatch,
        scores: Scores,
        loss: Loss,
        units: int,
        weighted: Tensor,
    ) -> "Pass":
        count = weighted.new_full((), units, dtype=torch.float32)  # unlike a copy, this needs no wait
        sums = {"weighted_loss": weighted, "units": count, "loss": loss.total, **loss.sums}
        return cls(
            examples,
            batch.input_ids.numel(),
            Scores(*(each.detach() for each in scores[:6])),
            {name: each.detach().float() for name, each in sums.items()},
            None if loss.pair_scores is None else loss.pair_scores.detach(),
        )

    def stacked_sums(self) -> Tensor:
        return torch.stack(list(self.sums.values()))


# It takes the model to call, the micro-batch's examples, the loss's weight, and whether the pass is the last.
ForwardBackward = Callable[[nn.Module, list[Example], float, bool], Pass]


class Accumulator:
    def __init__(
        self,
        forward_backward: ForwardBackward,
        engine: Engine[Scorer],
        runtime: Runtime,
        may_retry: bool,
        may_checkpoint: bool,  # more layers, when a single example is too much
    ) -> None:
        self._forward_backward, self._engine, self._runtime = forward_backward, engine, runtime
        self._scorer, self._may_retry, self._may_checkpoint = engine.model, may_retry, may_checkpoint
        self._is_first_step = True
        self._lowered_to: int | None = None
        # The most tokens that have fitted in a step's first pass, and in a later one, beside the gradients.
        self._fitted = [0, 0]

    def run(self, examples: Sequence[Example], weight: float) -> list[Pass]:
        """Accumulates the gradient of this rank's share of the step's examples."""
        own = [part for example in self._runtime.own_share(examples) for part in example.parts()]
        # A rank with nothing to do runs this with no weight, to stay in step with the others.
        filler = [min(examples, key=lambda example: example.tokens).parts()[0]], 0.0
        with self._scorer.fast_paths():
            if self._may_retry and mesh.count() == 1:
                return self._retrying(own, weight)
            if self._may_retry:
                return self._retrying_alone(own, weight, filler)
            batches = [(group, weight) for group in self._scorer.group(own, self._runtime.budget)]
            # Sharded engines communicate in every pass, so all ranks make as many.
            batches += [filler] * (mesh.highest(len(batches)) - len(batches))
            return [
                self._pass(self._engine.wrapped, *batch, is_last=place == len(batches))
                for place, batch in enumerate(batches, 1)
            ]

    def share_budget(self) -> None:
        """After a step, gives all ranks the lowest budget that one of them had to go down to."""
        if not self._may_retry:
            return
        runtime = self._runtime
        if (budget := mesh.lowest(self._lowered_to or runtime.budget)) < runtime.budget:
            logger.warning(
                "Memory ran out, so --micro_batch_tokens goes from %d to %d.", runtime.budget, budget
            )
            runtime.budget = budget
        self._lowered_to = None

    def _pass(self, model: nn.Module, examples: list[Example], weight: float, is_last: bool = True) -> Pass:
        remedy = (
            out_of_memory.for_micro_batches(self._runtime.budget)
            if len(examples) > 1
            else out_of_memory.FOR_ONE_EXAMPLE
        )
        with out_of_memory.advising(remedy), nullcontext() if is_last else self._engine.accumulating():
            done = self._forward_backward(model, examples, weight, is_last)
        if weight:
            return done
        return done._replace(sums={name: each * 0 for name, each in done.sums.items()}, pair_scores=None)

    def _retrying_alone(
        self, own: list[Example], weight: float, filler: tuple[list[Example], float]
    ) -> list[Pass]:
        """A DDP rank retries alone, so gradients are exchanged in a last pass that is sure to fit."""
        groups, last = self._scorer.group(own, self._runtime.budget), filler
        if groups and self._scorer.collate(groups[-1]).input_ids.numel() <= self._fitted[len(groups) > 1]:
            last = groups.pop(), weight
        passes = self._retrying([example for group in groups for example in group], weight)
        passes.append(self._pass(self._engine.wrapped, *last))
        if not self._is_first_step:  # which had no optimizer state beside it
            for place, each in enumerate(passes):
                self._fitted[place > 0] = max(self._fitted[place > 0], each.tokens)
        self._is_first_step = False
        return passes

    def _retrying(self, own: list[Example], weight: float) -> list[Pass]:
        while True:
            passes, budget = [], self._lowered_to or self._runtime.budget
            try:
                for group in self._scorer.group(own, budget):
                    passes.append(self._pass(self._scorer, group, weight))
                return passes
            except out_of_memory.OutOfMemory:
                if len(group) > 1:
                    self._lowered_to = min(budget, sum(example.tokens for example in group)) // 2
                elif self._may_checkpoint:
                    logger.warning("Memory ran out on one example, so every layer is now checkpointed.")
                    self._scorer.checkpoint_layers(Fraction(1), {})
                    self._may_checkpoint = False
                else:
                    raise
            # This is outside the handler, whose traceback holds the failed pass's activations.
            self._scorer.zero_grad()
            clear_device_cache(garbage_collection=True)
