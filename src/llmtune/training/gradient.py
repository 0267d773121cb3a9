"""One rank's part of a step's gradient: forward and backward over its rows."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from accelerate import Accelerator
from accelerate.utils import DistributedType
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from llmtune.data.examples import Example
from llmtune.distributed import ranks
from llmtune.models.scorer import Scorer, Scores
from llmtune.training import memory
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)


class Pass(NamedTuple):
    """What is kept of a row, detached and still on the device, which avoids a host sync for each."""

    examples: list[Example]
    scores: Scores
    loss: Tensor  # its weighted part of the step's
    tallies: dict[str, Tensor]
    is_stand_in: bool  # it only kept this rank in step with the others
    tokens: int = 0  # in its row


@dataclass
class Gradient:
    stage: Stage
    scorer: Scorer
    accelerator: Accelerator
    may_lower_budget: bool
    may_checkpoint: bool = False  # more layers, when a single example is too much
    _steps: int = 0
    _lowered_to: int | None = None
    # The most tokens that have fitted in a step's first row, and in a later one, beside the gradients.
    _fitted: list[int] = field(default_factory=lambda: [0, 0])

    def accumulate(self, wrapped: nn.Module, examples: Sequence[Example]) -> list[Pass]:
        """`examples` are the whole step's, and `wrapped` is the scorer under DDP, DeepSpeed or FSDP."""
        stage = self.stage
        own = [part for example in stage.runtime.own_share(examples) for part in stage.divide(example)]
        # The engines average the ranks' gradients, and we want their sum.
        weight = ranks.count() / sum(map(stage.units, examples))
        stand_in = stage.divide(min(examples, key=lambda example: example.tokens))[:1]
        with self.scorer.fast_paths():
            if self.may_lower_budget:
                return self._with_retries(wrapped, own, stand_in, weight)
            rows = [(group, weight) for group in self.scorer.group(own, stage.runtime.budget)]
            # Sharded engines communicate in every pass, so all ranks make as many.
            rows += [(stand_in, 0.0)] * (ranks.highest(len(rows)) - len(rows))
            return [
                self._pass(wrapped, *row, is_last=place == len(rows)) for place, row in enumerate(rows, 1)
            ]

    def share_budget(self) -> None:
        """After a step, gives all ranks the lowest budget that one of them had to go down to."""
        if not self.may_lower_budget:
            return
        runtime = self.stage.runtime
        if (budget := ranks.lowest(self._lowered_to or runtime.budget)) < runtime.budget:
            logger.warning(
                "Memory ran out, so --micro_batch_tokens goes from %d to %d.", runtime.budget, budget
            )
            runtime.budget = budget
        self._lowered_to = None

    def rows_not_finite(self, passes: Sequence[Pass]) -> list[int]:
        return [
            example.row
            for each in passes
            for example, scores in zip(each.examples, each.scores.by_example(each.examples), strict=True)
            if not self.stage.loss(scores, [example]).total.isfinite()
        ]

    def _pass(self, model: nn.Module, examples: list[Example], weight: float, is_last: bool = True) -> Pass:
        stage, accelerator = self.stage, self.accelerator
        accelerator.sync_gradients = is_last  # DeepSpeed then also updates the weights
        # Under ZeRO and FSDP, holding gradients back would hold them unsharded.
        shards = accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
        remedy = memory.for_rows(stage.runtime.budget) if len(examples) > 1 else memory.FOR_ONE_EXAMPLE
        with memory.advising(remedy), nullcontext() if is_last or shards else accelerator.no_sync(model):
            row = self.scorer.lay_out(examples)
            scores = model(row)
            tallies = stage.tally(stage.loss(scores, examples), examples)
            loss = weight * (tallies["loss"] + tallies["units"] * scores.router_loss)
            accelerator.backward(loss)
        counted = {name: tally.detach() * bool(weight) for name, tally in tallies.items()}
        kept = Scores(*(each.detach() for each in scores[:5]))
        return Pass(examples, kept, loss.detach(), counted, not weight, row.input_ids.numel())

    def _with_retries(
        self, wrapped: nn.Module, own: list[Example], stand_in: list[Example], weight: float
    ) -> list[Pass]:
        if ranks.count() == 1:
            return self._retrying(own, weight)
        # A rank retries on its own, so gradients are exchanged only in a last pass that is sure to fit.
        groups, last = self.scorer.group(own, self.stage.runtime.budget), (stand_in, 0.0)
        if groups and self.scorer.lay_out(groups[-1]).input_ids.numel() <= self._fitted[len(groups) > 1]:
            last = groups.pop(), weight
        passes = self._retrying([example for group in groups for example in group], weight)
        passes.append(self._pass(wrapped, *last))
        for place, each in enumerate(passes if self._steps else []):  # the first step has no optimizer state
            self._fitted[place > 0] = max(self._fitted[place > 0], each.tokens)
        self._steps += 1
        return passes

    def _retrying(self, own: list[Example], weight: float) -> list[Pass]:
        while True:
            passes, budget = [], self._lowered_to or self.stage.runtime.budget
            try:
                for group in self.scorer.group(own, budget):
                    passes.append(self._pass(self.scorer, group, weight))
                return passes
            except memory.OutOfMemory:
                if len(group) > 1:
                    self._lowered_to = min(budget, sum(example.tokens for example in group)) // 2
                elif self.may_checkpoint and self.scorer.checkpointed_share < 1:
                    logger.warning("Memory ran out on one example, so every layer is now checkpointed.")
                    self.scorer.checkpointed_share = Fraction(1)
                    self.scorer.activation_checkpointing_enable()
                else:
                    raise
            # Outside the handler, whose traceback holds the failed row's activations.
            self.scorer.zero_grad()
            clear_device_cache(garbage_collection=True)
