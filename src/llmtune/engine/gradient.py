"""One rank's part of a step's gradient: forward and backward over its rows."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from accelerate import Accelerator
from accelerate.utils import DistributedType
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from llmtune import ranks
from llmtune.data.sequences import Example
from llmtune.engine import memory
from llmtune.engine.stage import Stage
from llmtune.models.scorer import Scorer, Scores

logger = logging.getLogger(__name__)


class Pass(NamedTuple):
    """What is kept of a row, detached and still on the device, which avoids a host sync for each."""

    examples: list[Example]
    scores: Scores
    loss: Tensor  # its weighted part of the step's
    tallies: dict[str, Tensor]
    is_stand_in: bool  # it only kept this rank in step with the others


@dataclass(frozen=True)
class Gradient:
    stage: Stage
    scorer: Scorer
    accelerator: Accelerator
    may_lower_budget: bool

    def accumulate(self, wrapped: nn.Module, examples: Sequence[Example]) -> list[Pass]:
        """`examples` are the whole step's, and `wrapped` is the scorer under DDP, DeepSpeed or FSDP."""
        stage = self.stage
        own = [part for example in stage.runtime.own_share(examples) for part in stage.divide(example)]
        # The engines average the ranks' gradients, and we want their sum.
        weight = ranks.count() / sum(map(stage.units, examples))
        stand_in = stage.divide(min(examples, key=lambda example: example.tokens))[:1]
        with self.scorer.passing_rows():
            if self.may_lower_budget:
                passes = self._retrying(own, weight)
                if ranks.count() > 1:  # ranks retry on their own, so they exchange gradients only now
                    passes.append(self._pass(wrapped, stand_in, weight=0.0))
                return passes
            rows = [(group, weight) for group in self.scorer.group(own, stage.runtime.budget)]
            # Sharded engines communicate in every pass, so all ranks make as many.
            rows += [(stand_in, 0.0)] * (ranks.highest(len(rows)) - len(rows))
            return [
                self._pass(wrapped, *row, is_last=place == len(rows)) for place, row in enumerate(rows, 1)
            ]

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
            scores = model(self.scorer.lay_out(examples))
            tallies = stage.tally(stage.loss(scores, examples), examples)
            loss = weight * (tallies["loss"] + tallies["units"] * scores.router_loss)
            accelerator.backward(loss)
        counted = {name: tally.detach() * bool(weight) for name, tally in tallies.items()}
        return Pass(
            examples, Scores(*(each.detach() for each in scores[:5])), loss.detach(), counted, not weight
        )

    def _retrying(self, own: list[Example], weight: float) -> list[Pass]:
        runtime, budget = self.stage.runtime, self.stage.runtime.budget
        while True:
            passes = []
            try:
                for group in self.scorer.group(own, budget):
                    passes.append(self._pass(self.scorer, group, weight))
                break
            except memory.OutOfMemory:
                if len(group) == 1:
                    raise
                budget = min(budget, sum(example.tokens for example in group)) // 2
            # Outside the handler, whose traceback holds the failed row's activations.
            self.scorer.zero_grad()
            clear_device_cache(garbage_collection=True)
        if (budget := ranks.lowest(budget)) < runtime.budget:
            logger.warning(
                "Memory ran out, so --max_tokens_per_row goes from %d to %d.", runtime.budget, budget
            )
            runtime.budget = budget
        return passes
