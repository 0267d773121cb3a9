"""Defines the kernels that compute attention over a micro-batch's plan, and chooses among them.

Each takes query [tokens, heads, dim] and the gathered key and value [keys, key heads, dim].
"""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from transformers.utils import is_flash_attn_2_available

from llmtune.core import compat
from llmtune.data.batches import AttentionPlan
from llmtune.errors import UsageError
from llmtune.models.kernels import flex

# torch's CPU kernel computes every key that a mask hides, and with `is_causal` skips them only 512 at a time.
# So it is given a block of queries with the keys up to its end, unless a segment is long and needs no mask.
_CPU_QUERIES, _CPU_LONG = 128, 1024
_LARGEST_FLASH_HEAD = 256
_has_keyword = cache(compat.takes)
_HAS_AMX = torch.cpu.get_capabilities().get("amx_bf16")


@dataclass(frozen=True)
class Variant:
    """Says how one layer's attention differs from the plain kind."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own among them
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] logits that take weight but add no value
    dropout: float = 0.0

    @property
    def features(self) -> set[str]:
        return {name for name in ("window", "softcap", "sinks") if getattr(self, name) is not None} | (
            {"dropout"} if self.dropout else set()
        )


class LayerKind(NamedTuple):
    """Holds what decides whether a kernel can compute a layer's attention."""

    heads: int
    key_heads: int
    dim: int  # of a query or key head
    value_dim: int
    features: frozenset[str]

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> "LayerKind":
        return cls(query.shape[1], key.shape[1], key.shape[2], value.shape[2], frozenset(variant.features))

    def __str__(self) -> str:
        sizes = f"{self.dim}" if self.dim == self.value_dim else f"{self.dim} and {self.value_dim}"
        return ", ".join([f"heads of size {sizes}", *sorted(self.features)])


Run = Callable[..., Tensor]  # of query, key, value, plan and variant


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Run
    features: set[str]
    suits: Callable[[Set[str]], bool] = lambda features: True  # which combinations of those
    largest_head: float = math.inf
    barred: frozenset[LayerKind] = frozenset()  # where the start-up comparison found it wrong

    def allows(self, features: Set[str]) -> bool:
        return features <= self.features and self.suits(features)

    def takes(self, kind: LayerKind) -> bool:
        as_compared = kind._replace(features=kind.features - {"dropout"})
        fits = max(kind.dim, kind.value_dim) <= self.largest_head
        return fits and self.allows(kind.features) and as_compared not in self.barred


def best_kernel(kernels: Sequence[Kernel], kind: LayerKind) -> Kernel | None:
    return next((kernel for kernel in kernels if kernel.takes(kind)), None)


def _one_head_size(run: Run, multiple: int) -> Run:
    """Pads all heads with zeros to one size, for a kernel that needs that. DeepSeek's values are smaller."""

    def padded(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
        size = -(-max(query.shape[-1], value.shape[-1]) // multiple) * multiple
        if size == query.shape[-1] == value.shape[-1]:
            return run(query, key, value, plan, variant)
        states = (pad(tensor, (0, size - tensor.shape[-1])) for tensor in (query, key, value))
        return run(*states, plan, variant)[..., : value.shape[-1]]

    return padded


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        key,
        value,
        *_flash_bounds(plan),
        dropout_p=variant.dropout,
        softmax_scale=variant.scale,
        causal=True,
        window_size=(variant.window - 1, 0) if variant.window else (-1, -1),
        softcap=variant.softcap or 0.0,
    )


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
    options: dict[str, Any] = {
        "scale": variant.scale,
        "window_size": (variant.window - 1 if variant.window else -1, 0),
    }
    if _has_keyword(varlen_attn, "enable_gqa"):  # torch 2.11 takes grouped heads without being told
        options["enable_gqa"] = query.shape[1] != key.shape[1]
    output = varlen_attn(query, key, value, *_flash_bounds(plan), **options)
    assert isinstance(output, Tensor)
    return output


def _flex(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
    return flex.attend(query, key, value, plan, variant.scale, variant.window, variant.softcap, variant.sinks)


def _flash_bounds(plan: AttentionPlan) -> tuple[Tensor, Tensor, int, int]:
    return plan.query_bounds, plan.key_bounds, max(plan.query_lengths), max(plan.key_lengths)


def _by_segment(attend: Run) -> Run:
    """Makes a kernel from `attend`, which takes one segment as [1, heads, tokens, dim]."""

    def run(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
        # One split has one backward step, where each slice would allocate a full-size gradient.
        parts = query.split(plan.query_lengths), key.split(plan.key_lengths), value.split(plan.key_lengths)
        outputs = []
        for segment in zip(*parts, strict=True):
            q, k, v = (part[None].transpose(1, 2) for part in segment)
            outputs.append(attend(q, k, v, plan, variant).squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    return run


def _widened_on_cpu(run: Run) -> Run:
    """Without AMX, torch's CPU kernel emulates bf16, and its backward pass takes up to three times fp32's."""

    def widened(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
        if not (query.is_cpu and query.dtype == torch.bfloat16) or _HAS_AMX:
            return run(query, key, value, plan, variant)
        with torch.autocast("cpu", enabled=False):
            return run(query.float(), key.float(), value.float(), plan, variant).to(query.dtype)

    return widened


def _sdpa(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    attend = partial(scaled_dot_product_attention, dropout_p=variant.dropout, scale=variant.scale)
    if queries == 1 and keys <= (variant.window or keys):
        # A lone query sees every key, so the heads that share those can stand in for queries.
        grouped = query.reshape(1, key.shape[1], -1, query.shape[3])
        return attend(grouped, key, value).reshape(*query.shape[:3], -1)
    # `is_causal` aligns the mask top-left, which is right only for a segment without ancestors.
    is_causal = queries == keys and (variant.window is None or keys <= variant.window)
    is_cpu = query.device.type == "cpu"
    if not is_cpu:  # on a GPU, grouped heads would rule out the memory-efficient kernel
        key, value = repeat_heads(key, query), repeat_heads(value, query)
    attend = partial(attend, enable_gqa=query.shape[1] != key.shape[1])
    in_blocks = is_cpu and queries > _CPU_QUERIES and not (is_causal and keys > _CPU_LONG)
    if is_causal and not in_blocks:
        return attend(query, key, value, is_causal=True)
    mask = _mask(query, keys, plan, variant.window)
    if not in_blocks:
        return attend(query, key, value, mask)
    outputs, seen = [], keys - queries
    for block, rows in zip(query.split(_CPU_QUERIES, dim=2), mask.split(_CPU_QUERIES), strict=True):
        seen += len(rows)
        outputs.append(attend(block, key[:, :, :seen], value[:, :, :seen], rows[:, :seen]))
    return torch.cat(outputs, dim=2)


def _plain(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
    mask = _mask(query, key.shape[2], plan, variant.window)
    weights = attention_weights(query @ repeat_heads(key, query).mT * variant.scale, mask, variant)
    return dropout(weights.to(value.dtype), variant.dropout) @ repeat_heads(value, query)


def attention_weights(logits: Tensor, mask: Tensor | float, variant: Variant) -> Tensor:
    """Takes scaled logits [batch, heads, queries, keys] and an additive mask, and returns weights in fp32."""
    if variant.softcap is not None:
        logits = torch.tanh(logits / variant.softcap) * variant.softcap
    logits, keys = logits.float() + mask, logits.shape[3]
    if variant.sinks is not None:
        logits = torch.cat([logits, variant.sinks.float()[:, None, None].expand(*logits.shape[:3], 1)], dim=3)
    return logits.softmax(3)[..., :keys]


def repeat_heads(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def _mask(query: Tensor, keys: int, plan: AttentionPlan, window: int | None) -> Tensor:
    """Returns an additive mask. It is cached, so that all layers keep one copy for the backward pass."""
    queries = query.shape[2]
    kind = (queries, keys, window, query.dtype, query.device)
    if kind not in plan.masks:
        indices = torch.arange(keys, device=query.device)
        distance = indices[keys - queries :, None] - indices
        hidden = (distance < 0) | (distance >= (window or keys))
        plan.masks[kind] = query.new_zeros(queries, keys).masked_fill_(hidden, float("-inf"))
    return plan.masks[kind]


FLASH_ATTN = Kernel(
    "flash-attn",
    _one_head_size(_flash_attn, 8),
    {"window", "softcap", "dropout"},
    lambda features: not {"softcap", "dropout"} <= features,
    _LARGEST_FLASH_HEAD,
)
TORCH_FLASH = Kernel(
    "torch's variable-length flash kernel",
    _one_head_size(_torch_flash, 8),
    {"window"},
    largest_head=_LARGEST_FLASH_HEAD,
)
# It must be compiled first, which is worth it only where plain attention would be next.
FLEX = Kernel(
    "FlexAttention",
    _one_head_size(_flex, 16),
    {"window", "softcap", "sinks"},
    lambda features: "softcap" in features or "sinks" in features,
)
SDPA = Kernel("SDPA by segment", _widened_on_cpu(_by_segment(_sdpa)), {"window", "dropout"})
PLAIN = Kernel("plain attention by segment", _by_segment(_plain), {"window", "softcap", "sinks", "dropout"})
PORTABLE = (SDPA, PLAIN)


def flash_kernels(device: torch.device, dtype: torch.dtype) -> tuple[Kernel, ...]:
    """Returns the flash kernels that run on this device, best first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return ()
    return (FLASH_ATTN, TORCH_FLASH) if is_flash_attn_2_available() else (TORCH_FLASH,)


def kernel_choices(flash_attn: str, device: torch.device, dtype: torch.dtype) -> list[tuple[Kernel, ...]]:
    """Returns the sets of kernels that `--flash_attn` allows, in the order to try them."""
    flash = flash_kernels(device, dtype)
    if flash_attn == "fa2" and FLASH_ATTN not in flash:
        needs = "its package: pip install flash-attn --no-build-isolation"
        if not flash:
            needs = "a CUDA GPU from Ampere on, bf16 or fp16, and " + needs
        raise UsageError(
            f"--flash_attn fa2 needs {needs}\n--flash_attn auto takes the best kernel that is here."
        )
    if flash_attn in ("auto", "fa2") and device.type == "cuda":
        return [(*flash, FLEX, *PORTABLE), PORTABLE]
    return [(PLAIN,) if flash_attn == "disabled" else PORTABLE]
