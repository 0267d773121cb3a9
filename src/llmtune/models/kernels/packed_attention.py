"""Registers the attention function for packed micro-batches with transformers' `AttentionInterface`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from llmtune.core import compat
from llmtune.data.batches import AttentionPlan
from llmtune.distributed.sequence import Split
from llmtune.models.kernels.attention import Kernel, LayerKind, Variant, best_kernel, repeat_heads
from llmtune.models.kernels.lora import compute_type
from llmtune.models.kernels.ulysses import attend_split

NAME = "llmtune_packed"


class CannotPack(Exception):
    """The model needs something that packed micro-batches do not give it. The message says what."""


class Attention(Protocol):
    """Travels to every attention layer as a keyword."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """Takes and returns states [tokens, heads, dim]."""


class Packing:
    """Attends by a micro-batch's plan, and records what the layers asked for."""

    def __init__(
        self,
        plans: Sequence[AttentionPlan],
        kernels: Sequence[Kernel],
        used: dict[str, set[LayerKind]] | None = None,
        split: Split | None = None,
    ) -> None:
        self.plans = plans  # each for an equal share of the heads
        self.kernels = kernels  # best first
        self.used = {} if used is None else used  # kernel -> the kinds of layer that it ran
        self.split = split
        self._copies: dict[torch.device, list[AttentionPlan]] = {}

    @torch.compiler.disable  # the segments differ in every micro-batch
    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        kind = LayerKind.of(query, key, value, variant)
        if (kernel := best_kernel(self.kernels, kind)) is None:
            raise CannotPack(f"the kernel that was asked for lacks {' or '.join(sorted(variant.features))}")
        self.used.setdefault(kernel.name, set()).add(kind)
        if self.split:
            return attend_split(partial(self._run, kernel), self.split, query, key, value, variant)
        return self._run(kernel, query, key, value, variant)

    def _run(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        plan, *shifted = self._plans_on(query.device)
        if shifted:
            return _by_halves(kernel, query, key, value, [plan, *shifted], variant)
        if (index := plan.key_index) is not None:
            key, value = key.index_select(0, index), value.index_select(0, index)
        return kernel.run(query, key, value, plan, variant)

    def _plans_on(self, device: torch.device) -> list[AttentionPlan]:
        """Returns the plans on this device, because a model's layers may be on several."""
        if device not in self._copies:
            self._copies[device] = [plan.to(device) for plan in self.plans]
        return self._copies[device]


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Attention | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        raise CannotPack("its layers do not pass keywords on to their attention")
    others.pop("position_ids", None)
    unknown = [name for name, item in {"mask": attention_mask, **others}.items() if isinstance(item, Tensor)]
    if unknown:
        raise CannotPack(f"its attention takes a {unknown[0]} of its own")

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    variant = Variant(scale, sliding_window or None, softcap, s_aux, dropout)
    # Under autocast, RoPE and norms leave the query and key in fp32.
    dtype = compute_type(value)
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return packing.attend(query, key, value, variant)[None], None


def _by_halves(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, plans: list[AttentionPlan], variant: Variant
) -> Tensor:
    if key.shape[1] % 2:  # a key head would serve both halves
        key, value = repeat_heads(key, query), repeat_heads(value, query)
    sinks = [None, None] if variant.sinks is None else variant.sinks.tensor_split(2)
    halves = zip(
        *(states.tensor_split(2, dim=1) for states in (query, key, value)), plans, sinks, strict=True
    )
    # With a single head, one half is empty, and that crashes some kernels.
    outputs = [
        kernel.run(q, k, v, plan, replace(variant, sinks=half_sinks))
        for q, k, v, plan, half_sinks in halves
        if q.shape[1]
    ]
    return torch.cat(outputs, dim=1)


AttentionInterface.register(NAME, packed_attention)


def text_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Returns the configs from which the language model's layers read their attention, and no tower's."""
    text = model.config.get_text_config()
    parts = (module.config for module in model.modules() if isinstance(module, PreTrainedModel))
    return list({id(config): config for config in (text, *parts) if type(config) is type(text)}.values())


@contextmanager
def packed_attention_on(configs: Sequence[PreTrainedConfig]) -> Iterator[None]:
    """Turns packed attention on for the block. Outside it, `generate` and padding masks work as usual."""
    stock = [compat.attention_implementation(config) for config in configs]
    for config in configs:
        compat.set_attention_implementation(config, NAME)
    try:
        yield
    finally:
        for config, name in zip(configs, stock, strict=True):
            compat.set_attention_implementation(config, name)
