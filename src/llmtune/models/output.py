"""Defines what a model gives for a micro-batch, which is all that a loss sees of it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from llmtune.data.batches import tensor_like, to_device
from llmtune.data.examples import Example
from llmtune.distributed.sequence import Selection, Split
from llmtune.models.kernels.logprobs import ChunkedHead, HeadWeights

_LOGITS_AT_ONCE = 2**24  # 64 MB in fp32


@dataclass(frozen=True)
class LazyLogits:
    """Holds what the logits are computed from. An engine would cast these tensors if they were in a tuple."""

    states: Tensor  # lm_head's input [targets, size], or the logits themselves if there is no `head`
    targets: Tensor
    head: tuple[ChunkedHead, HeadWeights] | None
    temperature: float
    autocast: Callable[[], AbstractContextManager[Any]]
    selection: Selection | None = None  # if `states` and `targets` are only this rank's

    def map(self, function: Callable[..., Any], states: Tensor, per_target: Sequence[Tensor]) -> Any:
        """Each chunk's logits are freed at once, and are computed again in the backward pass."""

        def on_chunk(chunk: Tensor, *others: Tensor) -> Any:
            if self.head:
                form, weights = self.head
                with self.autocast():
                    chunk = form.logits(linear(chunk, *weights))
            return function(chunk.float() / self.temperature, *others)

        def join(parts: Sequence[Tensor]) -> Tensor:
            joined = torch.cat(list(parts))
            return self.selection.gather(joined) if self.selection else joined

        if self.selection:
            per_target = list(map(self.selection.shard, per_target))
        per_target = [to_device(tensor, states.device) for tensor in per_target]
        size = max(_LOGITS_AT_ONCE // (len(self.head[1].weight) if self.head else states.shape[1]), 1)
        chunks = zip(*(tensor.split(size) for tensor in (states, self.targets, *per_target)), strict=True)
        results = [
            checkpoint(on_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks
        ]
        if isinstance(results[0], Tensor):
            return join(results)
        return tuple(map(join, zip(*results, strict=True)))


class Output(NamedTuple):
    """A target is a token that has loss. Tensors follow the order of the examples and of their sequences.

    What the model was not set up to give is empty.
    """

    logprobs: Tensor  # [targets], fp32
    is_top: Tensor  # [targets], whether the target is the model's likeliest token
    known_entropy: Tensor  # [targets], if it was asked for
    values: Tensor  # [targets], the value head where each target is predicted
    end_values: Tensor  # [sequences], the value head at each last token: a reward model's score
    router_losses: Tensor | None = None  # [sequences], a mixture's weighted balancing loss, while training
    logits: LazyLogits | None = None
    # ZeRO-3 and FSDP prepare the backward pass when a gradient reaches a tensor that they saw in the output.
    anchor: Tensor | float = 0.0

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Output":
        logprobs, is_top, entropy, values, end_values = tensors
        return cls(logprobs, is_top, entropy, values, end_values)

    @property
    def entropy(self) -> Tensor:
        """Returns the entropy [targets] of each prediction."""
        if len(self.known_entropy) or not self.logits:
            return self.known_entropy
        return self.map_logits(lambda logits, _: -(logits.softmax(1) * logits.log_softmax(1)).sum(1))

    def map_logits(self, function: Callable[..., Any], *per_target: Tensor) -> Any:
        """Calls `function(logits, targets, *per_target)` on a few targets at a time, and joins the results.

        `logits` is [chunk, vocabulary] in fp32. The function returns a tensor [chunk, ...], or a tuple of
        them, and gradients pass through it. Tensors in `per_target` may be on the host.
        """
        if not self.logits:
            raise ValueError("This output has no logits: it is a reward model's, or has been detached.")
        states = self.logits.states
        anchor = self.anchor.to(states.dtype) if isinstance(self.anchor, Tensor) else self.anchor
        return self.logits.map(function, states + anchor, per_target)

    def router_loss(self, examples: Sequence[Example], counts: Sequence[int]) -> Tensor | float:
        """Returns a sum like a stage's loss, in which an example's sequences share its count."""
        if self.router_losses is None:
            return 0.0
        pairs = zip(examples, counts, strict=True)
        weights = [count / len(example.sequences) for example, count in pairs for _ in example.sequences]
        return self.router_losses[: len(weights)] @ tensor_like(weights, self.router_losses)  # fillers follow

    def gathered(self, split: Split) -> "Output":
        """Joins the ranks' parts, so that each computes the whole loss. The logits stay where they are."""
        *per_target, end_values = self._tensors()
        output = Output.of([*map(split.targets.gather, per_target), split.ends.gather(end_values)])
        logits = self.logits and replace(self.logits, selection=split.targets)
        return output._replace(router_losses=self.router_losses, logits=logits, anchor=self.anchor)

    def detach(self) -> "Output":
        """Returns the tensors alone, which hold no activations and no weights."""
        return Output.of(tensor.detach() for tensor in self._tensors())

    def split(self, examples: Sequence[Example]) -> list["Output"]:
        """Returns a view for each example. Logits that are divided among ranks cannot be split."""
        if len(examples) == 1:
            return [self]
        targets = [example.targets for example in examples]
        sequences = [len(example.sequences) for example in examples]
        columns = [
            tensor.split(sizes) if len(tensor) else [tensor] * len(examples)
            for tensor, sizes in zip(self._tensors(), [*[targets] * 4, sequences], strict=True)
        ]
        outputs = list(map(Output.of, zip(*columns, strict=True)))
        if not (logits := self.logits):
            return outputs
        parts = zip(outputs, logits.states.split(targets), logits.targets.split(targets), strict=True)
        return [
            output._replace(logits=replace(logits, states=states, targets=ids))
            for output, states, ids in parts
        ]

    def by_example(self, examples: Sequence[Example]) -> list["Output"]:
        """Splits the output into copies on the CPU, which can be kept or sent to other ranks."""
        on_host = Output.of(tensor.cpu() for tensor in self._tensors())
        return [Output.of(tensor.clone() for tensor in view[:5]) for view in on_host.split(examples)]

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in (self.logprobs, self.values, self.end_values))

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.logprobs, self.is_top, self.known_entropy, self.values, self.end_values
