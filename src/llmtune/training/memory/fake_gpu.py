"""Lets fake tensors on the CPU take a GPU's paths, so that a trace needs neither a GPU nor a CUDA build."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.utils import is_liger_kernel_available

from llmtune.core import compat
from llmtune.data.batches import AttentionPlan
from llmtune.distributed.mesh import ALONE, Axis, mesh
from llmtune.models.kernels.attention import FLEX, PLAIN, PORTABLE, TORCH_FLASH, Kernel, Variant
from llmtune.training.memory.meter import Meter


def attention_kernels(device: torch.device, flash_attn: str) -> tuple[Kernel, ...]:
    if flash_attn == "disabled":
        return (PLAIN,)
    return (TORCH_FLASH, FLEX, *PORTABLE) if device.type == "cuda" and flash_attn != "sdpa" else PORTABLE


def has_liger(device: torch.device) -> bool:
    """Liger's own code is traced, so it must be installed here too."""
    return device.type == "cuda" and is_liger_kernel_available()


def metered(kernel: Kernel, device: torch.device, meter: Meter) -> Kernel:
    """Returns the kernel as it behaves on that device."""

    def run(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, variant: Variant) -> Tensor:
        meter.usage.cached += (key.nbytes + value.nbytes) // len(key)
        if device.type == "cuda" and kernel.name != PLAIN.name:
            return FlashAttention.apply(query, key, value, meter, visible_pairs(plan, variant.window))
        # On MPS, SDPA keeps the attention weights for its backward pass too.
        return (PLAIN if device.type == "mps" else kernel).run(query, key, value, plan, variant)

    return replace(kernel, run=run)


def visible_pairs(plan: AttentionPlan, window: int | None) -> int:
    """Counts the pairs of a query and a key that it sees."""

    def up_to(length: int) -> int:
        causal = min(length, window or length)
        return causal * (causal + 1) // 2 + (length - causal) * causal

    segments = zip(plan.query_lengths, plan.key_lengths, strict=True)
    return sum(up_to(keys) - up_to(keys - queries) for queries, keys in segments)


class FlashAttention(torch.autograd.Function):
    """Allocates and counts what FlashAttention-2 does, including the buffers inside its backward kernel."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, meter: Meter, pairs: int) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        logsumexp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.meter, ctx.flops = meter, 2 * pairs * query.shape[1] * (query.shape[2] + value.shape[2])
        meter.usage.flops += ctx.flops
        meter.usage.launches += 1
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        gradients = [torch.empty_like(states) for states in (query, key, value)]
        # It sums the queries' gradient in fp32, and gives grouped keys and values one for each query head.
        ctx.meter.use_workspace(4 * query.numel() + 2 * query.nbytes * (key.shape[1] < query.shape[1]))
        ctx.meter.usage.flops += ctx.flops * 5 // 2
        ctx.meter.usage.launches += 3
        return *gradients, None, None


@contextmanager
def exchanging_nothing(meter: Meter, sequence_size: int) -> Iterator[None]:
    """Makes this process the first of a sequence axis, whose messages are counted and not sent."""

    def exchange(_: Tensor, parts: Tensor, group: None) -> None:
        meter.usage.traffic += parts[1:].nbytes
        meter.usage.launches += 1

    axes = mesh.with_axes(ALONE, Axis(0, sequence_size, None))
    with axes, patch.object(torch.distributed, "all_to_all_single", exchange):
        yield


@contextmanager
def launching_nothing(meter: Meter) -> Iterator[None]:
    """Has Triton's kernels counted and skipped. The Python code around them still allocates their outputs."""

    def launch(*args: Any, **kwargs: Any) -> None:
        meter.count_launch(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))

    with compat.triton_replaced_by(launch):
        yield
