"""The one model wrapper: log-probabilities at a row's target positions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.data.packing import group_for_packing, group_for_padding
from llmtune.data.rows import Row, packed_row, padded_row
from llmtune.data.sequences import Example
from llmtune.errors import UsageError
from llmtune.models.attention import Packing, packed_attention_on
from llmtune.models.head import ChunkedHead, from_logits
from llmtune.models.kernels import Kernel


class Scores(NamedTuple):
    """One entry for each target, sequence by sequence in the order of the row's examples."""

    logprobs: Tensor  # [targets], fp32
    is_top: Tensor  # [targets], whether the target is the model's likeliest token
    router_loss: Tensor | None  # a mixture of experts' weighted balancing loss, while training


class Scorer(nn.Module):
    """Starts on padded batches and the model's own logits. The probe turns on the faster paths that pass."""

    def __init__(self, lm: PreTrainedModel | PeftModel, router_weight: float = 0.0) -> None:
        super().__init__()
        self.lm, self.training = lm, lm.training
        self.router_weight = router_weight
        self.kernels: Sequence[Kernel] = ()
        self.kernels_used: dict[str, set[str]] = {}
        self.chunked_head: ChunkedHead | None = None
        self._in_pass = False

    def __getattr__(self, name: str) -> Any:
        """The Trainer and its callbacks take this for the model: `config`, `generate` and so on."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("lm"), name)

    def group(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        return (group_for_packing if self.kernels else group_for_padding)(examples, budget)

    def lay_out(self, examples: Sequence[Example]) -> Row:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return (packed_row if self.kernels else padded_row)(sequences)

    @contextmanager
    def passing_rows(self) -> Iterator[None]:
        """Must span the backward pass too, in which activation checkpointing runs the layers again."""
        with packed_attention_on(self.lm) if self.kernels else nullcontext():
            self._in_pass = True
            try:
                yield
            finally:
                self._in_pass = False

    def forward(self, row: Row) -> Scores:
        assert self._in_pass, "outside passing_rows(), packed sequences would see each other"
        inputs: dict[str, Any] = {"input_ids": row.input_ids, "use_cache": False}
        if row.plan is None:
            inputs["attention_mask"] = row.attention_mask
        else:
            inputs["position_ids"] = row.position_ids
            inputs["packing"] = Packing(row.plan, self.kernels, self.kernels_used)
        if balance := self.training and self.router_weight > 0:
            inputs["output_router_logits"] = True

        # Calling the whole model and catching the head's input works for any architecture.
        caught = []

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            hidden = args[0].flatten(0, 1).index_select(0, row.positions)  # [targets, size]
            caught.append(hidden)
            return (hidden[None, :1].detach() if self.chunked_head else hidden[None],)

        head = self.lm.get_output_embeddings()
        with head.register_forward_pre_hook(narrow):
            output = self.lm(**inputs)
        if self.chunked_head:
            logprobs, is_top = self.chunked_head(head, caught[0], row.targets)
        else:
            logprobs, is_top = from_logits(output.logits[0], row.targets)
        return Scores(logprobs, is_top, self.router_weight * output.aux_loss if balance else None)


def router_weight(lm: PreTrainedModel | PeftModel, asked: float | None) -> float:
    """The weight of a mixture of experts' balancing loss, which transformers drops unless it is asked for."""
    config = lm.config.get_text_config()
    own = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
    if own is not None:
        with torch.no_grad():  # some models declare a weight, but compute no such loss
            ids = torch.arange(4, device=lm.device)[None]
            if (
                getattr(lm(input_ids=ids, use_cache=False, output_router_logits=True), "aux_loss", None)
                is None
            ):
                own = None
    if own is None and asked:
        raise UsageError("--moe_aux_loss_coef has no effect: this model has no router loss.")
    return (own or 0.0) if asked is None else asked
