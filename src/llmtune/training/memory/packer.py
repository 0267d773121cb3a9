"""Divides a rank's shard of a batch into micro-batches, and makes them smaller if memory runs out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llmtune.core import out_of_memory
from llmtune.data.batches import TokenBatch, share_of_rank
from llmtune.data.examples import Example
from llmtune.distributed.mesh import mesh
from llmtune.models.modules import decoder_layers
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.training.memory.budget import choose_budget, stronger_savings
from llmtune.training.memory.deployment import Deployment
from llmtune.training.memory.savings import Savings, checkpointing_options
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    examples: list[Example]
    tokens: TokenBatch
    is_last: bool  # of the step, so its backward pass exchanges the gradients
    is_filler: bool  # it has no weight, and only keeps this rank in step with the others


class Packer:
    """Building one chooses the token budget, and the savings that make room for it."""

    def __init__(self, plan: Plan, model: ModelWrapper, start: Checkpoint | None = None) -> None:
        self._plan, self._deployment, self._layers = plan, Deployment.of(plan), len(decoder_layers(model.lm))
        self._is_sharded, self._may_retry = bool(plan.launch.sharding), plan.launch.may_lower_budget
        self.tokens, savings = choose_budget(plan, self._deployment, model)
        if start and self._may_retry:
            self.tokens = min(self.tokens, start.progress["micro_batch_tokens"])
        if self._is_sharded or mesh.sequence.size > 1:  # the devices may differ, and recomputing communicates
            self.tokens, savings = mesh.all_reduce_min(self.tokens), max(mesh.gather(lambda: savings))
        self._apply(savings, model)

        self._lowered_to: int | None = None  # on this rank, during this step
        self._failed: MicroBatch | None = None
        self._sizes: list[int] = []  # of this step's micro-batches
        # The most tokens that have fitted in a step's first micro-batch, and in one beside the gradients.
        self._fitted: list[int] | None = None

    def __str__(self) -> str:
        return "; ".join([f"up to {self.tokens:,} tokens", *self.savings.describe(self._layers)])

    def pack(self, batch: Sequence[Example], model: ModelWrapper) -> Iterator[MicroBatch]:
        shard = share_of_rank(batch, mesh.data.rank, mesh.data.size)
        parts = [part for example in shard for part in example.parts()]
        groups = model.group(parts, self._lowered_to or self.tokens)
        count = len(groups)
        if self._is_sharded:  # these engines communicate in every pass, so all ranks make as many
            count = mesh.all_reduce_max(count)
        elif not groups or (self._may_retry and mesh.size > 1 and not self._is_sure_to_fit(groups, model)):
            count += 1  # a DDP rank retries alone, which it cannot do in the pass that exchanges gradients

        filler, self._sizes = [min(batch, key=lambda example: example.tokens).parts()[0]], []
        for index in range(count):
            examples = groups[index] if index < len(groups) else filler
            tokens = model.collate(examples)
            self._sizes.append(tokens.input_ids.numel())
            yield MicroBatch(examples, tokens, is_last=index == count - 1, is_filler=examples is filler)

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        is_divisible = len(micro_batch.examples) > 1
        remedy = (
            out_of_memory.for_micro_batches(self.tokens) if is_divisible else out_of_memory.FOR_ONE_EXAMPLE
        )
        self._failed = micro_batch
        with out_of_memory.advising(remedy):
            yield
        self._failed = None

    def make_room(self, model: ModelWrapper) -> bool:
        """Call this when memory has run out. It tells whether the step may be tried again."""
        failed, self._failed = self._failed, None
        if not (failed and self._may_retry) or (failed.is_last and mesh.size > 1):
            return False
        if len(failed.examples) > 1:
            tokens = sum(example.tokens for example in failed.examples)
            self._lowered_to = min(self._lowered_to or self.tokens, tokens) // 2
        elif savings := next(
            stronger_savings(self._plan, self._deployment, self.savings, self._layers), None
        ):
            logger.warning(
                "Memory ran out on one example. It now has %s.", " and ".join(savings.describe(self._layers))
            )
            self._apply(savings, model)
        else:
            return False
        return True

    def end_step(self) -> None:
        """Gives all ranks the lowest budget that one of them had to go down to."""
        if not self._may_retry:
            return
        if (tokens := mesh.all_reduce_min(self._lowered_to or self.tokens)) < self.tokens:
            logger.warning("Memory ran out, so --micro_batch_tokens goes from %d to %d.", self.tokens, tokens)
        self.tokens, self._lowered_to = tokens, None
        if self._fitted is None:  # the first step had no optimizer state beside it, and so shows nothing
            self._fitted = [0, 0]
        else:
            self._fitted = [max(self._fitted[0], self._sizes[0]), max(self._fitted[1], 0, *self._sizes[1:])]

    def _apply(self, savings: Savings, model: ModelWrapper) -> None:
        self.savings, options = savings, checkpointing_options(self._plan.launch.flags)
        savings.apply(model, self._plan.stage.auxiliary_models, self._deployment.device, options)

    def _is_sure_to_fit(self, groups: list[list[Example]], model: ModelWrapper) -> bool:
        fitted = self._fitted[len(groups) > 1] if self._fitted else 0
        return model.collate(groups[-1]).input_ids.numel() <= fitted
