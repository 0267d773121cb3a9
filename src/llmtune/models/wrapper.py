"""Wraps a model so that it gives log-probabilities and values at a micro-batch's target positions."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from llmtune.core import compat
from llmtune.data.batches import (
    Collate,
    Span,
    TokenBatch,
    group_for_packing,
    group_for_padding,
    one_span,
    pack,
    pack_shifted,
    pad,
)
from llmtune.data.examples import Example
from llmtune.distributed.mesh import ALONE, Axis, mesh
from llmtune.models.extension import Extension, trained_extension
from llmtune.models.kernels.adaptive_rope import AdaptiveRope
from llmtune.models.kernels.attention import Kernel, LayerKind
from llmtune.models.kernels.balancing import balancing_losses
from llmtune.models.kernels.fusing import Fusion, compiling
from llmtune.models.kernels.logprobs import ChunkedHead, HeadWeights, from_logits
from llmtune.models.kernels.packed_attention import Packing, packed_attention_on, text_configs
from llmtune.models.kernels.recurrent import RecurrentLayers
from llmtune.models.kernels.segments import Segments
from llmtune.models.kernels.tiling import tiling
from llmtune.models.modules import decoder_layers, without_peft
from llmtune.models.output import LazyLogits, Output
from llmtune.models.placement import Placement
from llmtune.models.value_head import ValueHead


@dataclass(frozen=True)
class FastPaths:
    """Lists the fast paths that passed their start-up comparison. With none, the model runs as it is."""

    kernels: Sequence[Kernel] = ()  # attention on packed micro-batches; without any they are padded
    liger: Sequence[str] = ()  # the operators that run as Liger's kernels
    chunked_head: ChunkedHead | None = None
    kernels_used: dict[str, set[LayerKind]] = field(default_factory=dict)  # filled as layers run
    extensions: Sequence[Extension] = ()  # those that the data needs
    splits_sequences: bool = False  # along the mesh's sequence axis

    def padded(self) -> "FastPaths":
        return replace(self, kernels=(), kernels_used={})

    def describe(self, lm: PreTrainedModel | PeftModel) -> str:
        layout = f"padded, with the model's {compat.attention_implementation(lm.config)} attention"
        if self.kernels:
            layout = f"packed, with {' and '.join(self.kernels_used) or 'no attention'}"
        return f"{layout}; Liger's {', '.join(self.liger)}" if self.liger else layout


class ModelWrapper(nn.Module):
    """Holds a language model, with the value head or the critic that is trained beside it."""

    def __init__(
        self,
        lm: PreTrainedModel | PeftModel,
        placement: Placement,
        paths: FastPaths,
        *,
        value_head: ValueHead | None = None,
        critic: "ModelWrapper | None" = None,  # gives the values instead of a head
        gives: Literal["logprobs", "logits"] | None = "logprobs",  # the first includes the second
        temperature: float = 1.0,
        router_weight: float = 0.0,
        pools_router_loss: bool = False,  # over a micro-batch, and not each sequence
        shifts_attention: bool = False,  # in training
    ) -> None:
        super().__init__()
        self.lm, self.training = lm, lm.training
        self.placement, self.paths = placement, paths
        self.value_head, self.critic, self.gives = value_head, critic, gives
        self.temperature, self.router_weight = temperature, router_weight
        self.pools_router_loss, self.shifts_attention = pools_router_loss, shifts_attention
        self.tile_tokens = 0  # the most that go through an MLP at once, or 0 for all
        self._in_pass, self._has_mode = False, False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other modules, and finds their fast paths for itself."""
        found = {"_fusion", "_text_configs", "_recurrent_layers", "adaptive_rope"}
        return {name: value for name, value in super().__getstate__().items() if name not in found}

    @property
    def config(self) -> PreTrainedConfig:
        """DeepSpeed reads the hidden size from here, to choose its buckets."""
        return self.lm.config

    @property
    def extensions(self) -> list[Extension]:
        return list(filter(None, (trained_extension(self.lm), *self.paths.extensions)))

    @property
    def sequence_axis(self) -> Axis:
        """Names the ranks that split each micro-batch. They must make the same calls on the same examples."""
        return mesh.sequence if self.paths.splits_sequences else ALONE

    def train(self, mode: bool = True) -> "ModelWrapper":
        """Visits the modules only if the mode changes. At first they may be in different modes."""
        if not (self._has_mode and self.training == self.lm.training == mode):
            super().train(mode)
        self._has_mode = True
        return self

    def variant(self, **changes: Any) -> "ModelWrapper":
        """Returns a model on the same weights, with these of the constructor's arguments changed."""
        names = inspect.signature(ModelWrapper).parameters
        return ModelWrapper(**{name: getattr(self, name) for name in names} | changes)

    def autocast(self) -> torch.autocast:
        return self.placement.precision.autocast(self.placement.device)

    def for_inference(self) -> PreTrainedModel | PeftModel:
        """Returns the model alone. Layers trained in fp32 among frozen ones in 16 bits get autocast."""
        base = without_peft(self.lm)
        weights = (weight for name, weight in base.named_parameters() if "lora_" not in name)
        if len({weight.dtype for weight in weights if weight.is_floating_point()}) > 1:
            base.forward = self.autocast()(base.forward)
        return self.lm.eval()

    def group(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """`budget` counts the tokens of one rank."""
        budget *= self.sequence_axis.size
        if not self.paths.kernels:
            return group_for_padding(examples, budget)
        return group_for_packing(examples, budget, not (self.shifts_attention and self.training), self.span)

    def collate(self, examples: Sequence[Example]) -> TokenBatch:
        sequences = [sequence for example in examples for sequence in example.sequences]
        shifts = self.shifts_attention and self.training
        packed: Collate = pack_shifted if shifts else partial(pack, axis=self.sequence_axis, span=self.span)
        fillers = [sequence for extension in self.extensions for sequence in extension.filler(examples)]
        batch = (packed if self.paths.kernels else pad)(sequences + fillers)
        if fillers:
            batch = replace(batch, ends=batch.ends[: len(sequences)])
        return batch.to(self.placement.device)

    def fast_layers(self) -> AbstractContextManager[None]:
        if self.placement.compiler and self.training:
            return compiling(decoder_layers(self.lm), self.placement.compiler)
        return self._fusion.applied()

    @cached_property
    def _fusion(self) -> Fusion:
        return Fusion(self.lm, self.paths.liger, self.placement.allows_fusing)

    @cached_property
    def _text_configs(self) -> list[PreTrainedConfig]:
        return text_configs(self.lm)

    @cached_property
    def _recurrent_layers(self) -> RecurrentLayers:
        return RecurrentLayers(self.lm)

    @cached_property
    def adaptive_rope(self) -> AdaptiveRope | None:
        return AdaptiveRope.of(self.lm)

    @property
    def span(self) -> Span:
        return self.adaptive_rope.span if self.adaptive_rope else one_span

    @contextmanager
    def fast_paths(self) -> Iterator[None]:
        """Turns the fast paths on. Keep them on for the backward pass, which may run layers again."""
        with ExitStack() as stack:
            if self.paths.kernels:
                stack.enter_context(packed_attention_on(self._text_configs))
                stack.enter_context(self._recurrent_layers.packed())
            stack.enter_context(self.fast_layers())
            if self.adaptive_rope:
                stack.enter_context(self.adaptive_rope.applied())
            if self.tile_tokens:
                stack.enter_context(tiling(decoder_layers(self.lm), self.tile_tokens))
            if self.critic:
                stack.enter_context(self.critic.fast_paths())
            self._in_pass = True
            try:
                yield
            finally:
                self._in_pass = False

    @torch.no_grad()
    def infer(self, examples: Sequence[Example], budget: int, entropy: bool = False) -> list[Output]:
        """Returns each example's output, in evaluation mode."""
        self.eval()
        groups, found = self.group(examples, budget), dict[int, Output]()
        with self.fast_paths():  # all passes are under way before the host waits for any
            outputs = [self(self.collate(group), entropy, with_logprobs=True).detach() for group in groups]
        for group, output in zip(groups, outputs, strict=True):
            found.update(zip(map(id, group), output.by_example(group), strict=True))
        return [found[id(example)] for example in examples]

    @torch.no_grad()
    def hidden_states(self, examples: Sequence[Example], budget: int) -> list[Tensor]:
        """Returns each example's input to lm_head at its targets, on the host."""
        self.eval()
        found = dict[int, Tensor]()
        with self.fast_paths(), self.autocast():
            for group in self.group(examples, budget):
                batch = self.collate(group)
                states = self._run(batch, needs_logits=False)[1].to(self.placement.precision.compute)
                states = (batch.split.targets.gather(states) if batch.split else states).cpu()
                found.update(
                    zip(map(id, group), states.split([example.targets for example in group]), strict=True)
                )
        return [found[id(example)] for example in examples]

    def forward(self, batch: TokenBatch, entropy: bool = False, with_logprobs: bool = False) -> Output:
        assert self._in_pass, "outside fast_paths(), packed sequences would see each other"
        # DeepSpeed would leave autocast off, and so score differently from `infer`. Its cache would hold
        # every trained weight in 16 bits until the pass ends, even in checkpointed layers.
        with self.placement.precision.autocast(self.placement.device, caches=False):
            output = self._output(batch, entropy, with_logprobs)
        output = output.gathered(batch.split) if batch.split else output
        return output._replace(values=self.critic(batch).values) if self.critic else output

    def inputs(self, batch: TokenBatch) -> dict[str, Any]:
        """Returns the micro-batch as the model's keywords."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids}
        if batch.plan is None:
            inputs["attention_mask"] = batch.attention_mask
        else:
            plans = [batch.plan, batch.shifted_plan] if batch.shifted_plan else [batch.plan]
            packing = Packing(plans, self.paths.kernels, self.paths.kernels_used, batch.split)
            inputs |= {"position_ids": batch.position_ids, "packing": packing}
            if self._recurrent_layers.sources:
                inputs["recurrence"] = Segments(batch.plan)
        if self.adaptive_rope:
            inputs |= self.adaptive_rope.inputs(batch)
        for extension in self.extensions:
            inputs |= extension.inputs(self, batch)
        return inputs

    def _run(self, batch: TokenBatch, needs_logits: bool, **keywords: Any) -> tuple[Any, Tensor, Tensor]:
        """Returns the model's output, and lm_head's input at the targets and at the sequences' ends."""
        # Calling the whole model and catching the head's input works for any architecture.
        caught = []

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            states = args[0].flatten(0, 1).to(batch.positions.device)
            caught.extend([states.index_select(0, batch.positions), states.index_select(0, batch.ends)])
            return (caught[0][: None if needs_logits else 0][None],)

        with self.lm.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self.lm(**self.inputs(batch), use_cache=False, **keywords)
        return output, caught[0], caught[1]

    def _output(self, batch: TokenBatch, entropy: bool, with_logprobs: bool) -> Output:
        head, form = self.lm.get_output_embeddings(), self.paths.chunked_head
        balance = {"output_router_logits": True} if self.training and self.router_weight > 0 else {}
        result, hidden, last_hidden = self._run(batch, bool(self.gives and not form), **balance)

        logprobs = is_top = entropies = values = end_values = hidden.new_zeros(0, dtype=torch.float32)
        if self.value_head and not self.critic:
            values, end_values = self.value_head(hidden), self.value_head(last_hidden)
        router_losses = None
        if balance:
            losses = balancing_losses(self.lm, result.router_logits, batch, self.pools_router_loss)
            router_losses = self.router_weight * losses
        if not self.gives:
            return Output(logprobs, is_top, entropies, values, end_values, router_losses)

        states, compute, lazy_head = result.logits[0], from_logits, None
        if form:
            states, compute = hidden, partial(form, weights := HeadWeights.of(head))
            # Views keep the head's weights whole after this pass, when ZeRO-3 has let go of them.
            lazy_head = form, weights.map(lambda tensor: tensor.view_as(tensor))
        if self.gives == "logprobs" or with_logprobs:
            logprobs, is_top, entropies = compute(states, batch.targets, self.temperature, entropy)
        logits = LazyLogits(states, batch.targets, lazy_head, self.temperature, self.autocast)
        return Output(
            logprobs, is_top, entropies, values, end_values, router_losses, logits, states[:0].sum()
        )
