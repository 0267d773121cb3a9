"""The one model wrapper: log-probabilities and values at a row's target positions."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.data.batches import (
    MicroBatch,
    group_for_packing,
    group_for_padding,
    pack,
    pack_shifted,
    pad,
)
from llmtune.data.examples import Example
from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError
from llmtune.kernels.attention import Kernel, LayerKind
from llmtune.kernels.fusing import Compiler, compiling, fusing
from llmtune.kernels.logprobs import ChunkedHead, from_logits
from llmtune.kernels.packed_attention import Packing, packed_attention_on
from llmtune.models.methods.prefix import has_prefix
from llmtune.models.modules import decoder_layers, without_peft
from llmtune.models.placement import Placement
from llmtune.models.value_head import ValueHead

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    """Sequence by sequence, in the order of the row's examples. What was not asked for is empty."""

    logprobs: Tensor  # [targets], fp32
    is_top: Tensor  # [targets], whether the target is the model's likeliest token
    entropy: Tensor  # [targets]
    values: Tensor  # [targets], the value head where each target is predicted
    end_values: Tensor  # [sequences], the value head at each last token: a reward model's score
    router_loss: Tensor | float = 0.0  # a mixture of experts' weighted balancing loss, while training

    def by_example(self, examples: Sequence[Example]) -> list["Scores"]:
        """On the CPU, and each with storage of its own, to be kept or sent to other ranks."""
        targets, sequences = [each.targets for each in examples], [len(each.sequences) for each in examples]
        columns = [
            tensor.cpu().split(sizes) if len(tensor) else [tensor.cpu()] * len(examples)
            for tensor, sizes in zip(self[:5], [targets] * 4 + [sequences], strict=True)
        ]
        return [Scores(*(part.clone() for part in parts)) for parts in zip(*columns, strict=True)]


class Scorer(nn.Module):
    """Starts on padded batches and the model's own logits. The probe turns on the faster paths that pass."""

    is_quantized = False  # or the Trainer, which sees no adapter on this wrapper, would refuse it

    def __init__(
        self, lm: PreTrainedModel | PeftModel, placement: Placement, router_weight: float = 0.0
    ) -> None:
        super().__init__()
        self.lm, self.training = lm, lm.training
        self.placement, self.router_weight = placement, router_weight
        self.value_head: ValueHead | None = None
        self.critic: Scorer | None = None  # gives the values instead
        self.values_only = False
        self.temperature = 1.0
        self.shifts_attention = False  # in training
        self.kernels: Sequence[Kernel] = ()
        self.kernels_used: dict[str, set[LayerKind]] = {}
        self.liger: Sequence[str] = ()  # the operators that run as Liger's kernels
        self.chunked_head: ChunkedHead | None = None
        # These two fetch a module's weights only when it is called.
        self.fuses = not (placement.zero3 or placement.over_devices)
        self.compiler: Compiler | None = None  # for training, instead of fusing by hand
        self.checkpointed_share = Fraction(1)  # of the layers, once activation checkpointing is enabled
        self._in_pass = False

    def __getattr__(self, name: str) -> Any:
        """The Trainer and its callbacks take this for the model: `config`, `generate` and so on."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("lm"), name)

    def activation_checkpointing_enable(self, **options: Any) -> None:
        for scorer in filter(None, (self, self.critic)):
            scorer.lm.activation_checkpointing_enable(**options)
            if self.checkpointed_share < 1:
                # The last layers keep their activations, which are freed before any recomputing starts.
                layers: list[Any] = list(decoder_layers(scorer.lm))
                for layer in layers[math.ceil(self.checkpointed_share * len(layers)) :]:
                    layer.gradient_checkpointing = False

    def take_paths_of(self, other: "Scorer") -> None:
        """A copy of a model computes just as the original does, with no start-up comparison of its own."""
        self.kernels, self.liger, self.chunked_head = other.kernels, other.liger, other.chunked_head

    def autocast(self) -> torch.autocast:
        return self.placement.precision.autocast(self.placement.device)

    def for_inference(self) -> PreTrainedModel | PeftModel:
        """The model alone. Layers that were trained in fp32 among frozen ones in 16 bits need autocast."""
        base = without_peft(self.lm)
        weights = (weight for name, weight in base.named_parameters() if "lora_" not in name)
        if len({weight.dtype for weight in weights if weight.is_floating_point()}) > 1:
            base.forward = self.autocast()(base.forward)
        return self.lm.eval()

    def group(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        if not self.kernels:
            return group_for_padding(examples, budget)
        return group_for_packing(examples, budget, sharing=not (self.shifts_attention and self.training))

    def lay_out(self, examples: Sequence[Example]) -> MicroBatch:
        sequences = [sequence for example in examples for sequence in example.sequences]
        packed = pack_shifted if self.shifts_attention and self.training else pack
        return (packed if self.kernels else pad)(sequences).to(self.placement.device)

    def fast_layers(self) -> AbstractContextManager[None]:
        if self.compiler and self.training:
            return compiling(decoder_layers(self.lm), self.compiler)
        return fusing(self.lm, self.liger, self.fuses)

    @contextmanager
    def fast_paths(self) -> Iterator[None]:
        """Must span the backward pass too, in which activation checkpointing runs the layers again."""
        with ExitStack() as stack:
            if self.kernels:
                stack.enter_context(packed_attention_on(self.lm))
            stack.enter_context(self.fast_layers())
            if self.critic:
                stack.enter_context(self.critic.fast_paths())
            self._in_pass = True
            try:
                yield
            finally:
                self._in_pass = False

    @torch.no_grad()
    def infer(self, examples: Sequence[Example], budget: int, entropy: bool = False) -> list[Scores]:
        """Each example's scores, in evaluation mode."""
        self.eval()
        groups, found = self.group(examples, budget), dict[int, Scores]()
        with self.fast_paths():  # all rows are under way before the host waits for any
            scores = [self(self.lay_out(group), entropy) for group in groups]
        for group, own in zip(groups, scores, strict=True):
            found.update(zip(map(id, group), own.by_example(group), strict=True))
        return [found[id(example)] for example in examples]

    def forward(self, row: MicroBatch, entropy: bool = False) -> Scores:
        assert self._in_pass, "outside fast_paths(), packed sequences would see each other"
        with self.autocast():  # DeepSpeed would leave it off, and so score differently from `infer`
            return self._score(row, entropy)

    def inputs(self, row: MicroBatch) -> dict[str, Any]:
        """The row as the model's keywords."""
        if row.plan is None:
            return {"input_ids": row.input_ids, "attention_mask": row.attention_mask}
        packing = Packing([row.plan, *filter(None, [row.shifted_plan])], self.kernels, self.kernels_used)
        return {"input_ids": row.input_ids, "position_ids": row.position_ids, "packing": packing}

    def _score(self, row: MicroBatch, entropy: bool) -> Scores:
        inputs = self.inputs(row) | {"use_cache": False}
        if balance := self.training and self.router_weight > 0:
            inputs["output_router_logits"] = True

        # Calling the whole model and catching the head's input works for any architecture.
        caught = []

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            states = args[0].flatten(0, 1).to(row.positions.device)
            caught.extend([states.index_select(0, row.positions), states.index_select(0, row.ends)])
            return (caught[0][: 0 if self.chunked_head or self.values_only else None][None],)

        head = self.lm.get_output_embeddings()
        with head.register_forward_pre_hook(narrow):
            output = self.lm(**inputs)
        hidden, last_hidden = caught  # [targets, size], [sequences, size]

        logprobs = is_top = entropies = values = end_values = hidden.new_zeros(0, dtype=torch.float32)
        if self.critic:
            values = self.critic(row).values
        elif self.value_head:
            values, end_values = self.value_head(hidden), self.value_head(last_hidden)
        if self.chunked_head and not self.values_only:
            logprobs, is_top, entropies = self.chunked_head(
                head, hidden, row.targets, self.temperature, entropy
            )
        elif not self.values_only:
            logprobs, is_top, entropies = from_logits(
                output.logits[0], row.targets, self.temperature, entropy
            )
        router_loss = self.router_weight * output.aux_loss if balance else 0.0
        return Scores(logprobs, is_top, entropies, values, end_values, router_loss)


def router_weight(lm: PreTrainedModel | PeftModel, asked: float | None) -> float:
    """The weight of a mixture of experts' balancing loss, which transformers drops unless it is asked for."""
    config = lm.config.get_text_config()
    own = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
    if own and has_prefix(lm):  # peft lengthens the mask, which then no longer fits the router's logits
        if asked:
            raise UsageError("--moe_aux_loss_coef cannot go with --finetuning_type prefix.")
        if asked is None:
            logger.warning("A prefix is trained without the model's router loss.")
        return 0.0
    if own is not None:
        with torch.no_grad(), runnable(lm):  # some models declare a weight, but compute no such loss
            output = lm(
                input_ids=torch.arange(4, device=lm.device)[None], use_cache=False, output_router_logits=True
            )
        own = None if getattr(output, "aux_loss", None) is None else own
    if own is None and asked:
        raise UsageError("--moe_aux_loss_coef has no effect: this model has no router loss.")
    return (own or 0.0) if asked is None else asked
