"""Divides a rank's shard of a batch into micro-batches, and makes them smaller if memory runs out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

from llmtune.core import out_of_memory
from llmtune.data.batches import TokenBatch, share_of_rank
from llmtune.data.examples import Example
from llmtune.distributed.mesh import mesh
from llmtune.models.kernels import liger
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.training.memory.activations import footprint_of
from llmtune.training.memory.budget import Memory
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    examples: list[Example]
    tokens: TokenBatch
    is_last: bool  # of the step, so its backward pass exchanges the gradients
    is_filler: bool  # it has no weight, and only keeps this rank in step with the others


class Packer:
    """Building one chooses the token budget, and the layers that recompute their activations."""

    def __init__(self, plan: Plan, model: ModelWrapper, start: Checkpoint | None = None) -> None:
        launch, lm = plan.launch, model.lm
        has_liger = {liger.NORM, liger.SWIGLU} <= set(model.paths.liger)
        is_whole = launch.shares.weights == 1 and model.placement.allows_fusing
        footprint = footprint_of(
            lm, plan.tuning.method, model.paths.kernels, has_liger, is_whole, plan.args.device
        )
        memory = Memory.of(model, plan.stage.auxiliary_models, plan.longest, launch.shares, footprint)
        self.tokens, self.checkpointed_layers = plan.fit(memory)
        if start and launch.may_lower_budget:
            self.tokens = min(self.tokens, start.progress["micro_batch_tokens"])
        if self.checkpointed_layers:
            options = launch.flags.get("activation_checkpointing_kwargs") or {}
            model.checkpoint_layers(Fraction(self.checkpointed_layers, memory.layers), options)

        self._layers, self._is_sharded, self._may_retry = (
            memory.layers,
            bool(launch.sharding),
            launch.may_lower_budget,
        )
        self._may_checkpoint = plan.requested_checkpointing is None and lm.supports_gradient_checkpointing
        self._lowered_to: int | None = None  # on this rank, during this step
        self._failed: MicroBatch | None = None
        self._sizes: list[int] = []  # of this step's micro-batches
        # The most tokens that have fitted in a step's first micro-batch, and in one beside the gradients.
        self._fitted: list[int] | None = None

    def __str__(self) -> str:
        text = f"up to {self.tokens:,} tokens"
        if self.checkpointed_layers:
            text += f"; activation checkpointing in {self.checkpointed_layers} of {self._layers} layers"
        return text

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
        elif self._may_checkpoint and self.checkpointed_layers < self._layers:
            logger.warning("Memory ran out on one example, so every layer is now checkpointed.")
            model.checkpoint_layers(Fraction(1), {})
            self.checkpointed_layers = self._layers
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

    def _is_sure_to_fit(self, groups: list[list[Example]], model: ModelWrapper) -> bool:
        fitted = self._fitted[len(groups) > 1] if self._fitted else 0
        return model.collate(groups[-1]).input_ids.numel() <= fitted
