"""Adds LoRA's update to copies of the base weights, so that a generated token costs what the base's does."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmtune.models.kernels.fusing import replacing
from llmtune.models.kernels.lora import LoraGroup, is_plain_lora
from llmtune.models.kernels.onednn import product

# Copying this many bytes takes about half as long as a layer's adapter takes in one step.
_CPU_BYTES_A_STEP, _GPU_BYTES_A_STEP = 64_000, 2_000_000
_SAMPLED_ROWS, _LEAST_SURVIVING = 64, 0.99


@contextmanager
def merging(model: nn.Module, dtype: torch.dtype, steps: int, room: float) -> Iterator[None]:
    """Merges for the block, if that pays within `steps`, fits in `room` bytes, and keeps the update."""
    layers: list[Any] = [
        module
        for module in model.modules()
        if is_plain_lora(module) and type(module.base_layer) in (nn.Linear, Conv1D)
    ]
    size = sum(layer.weight.numel() for layer in layers) * dtype.itemsize
    a_step = _CPU_BYTES_A_STEP if layers and layers[0].weight.is_cpu else _GPU_BYTES_A_STEP
    if not (0 < size <= min(room, len(layers) * steps * a_step) and _survives_rounding(layers, dtype)):
        layers = []
    with replacing({layer: partial(_forward, weight=torch.addmm(*_parts(layer, dtype))) for layer in layers}):
        yield


def _forward(layer: Any, inputs: Tensor, weight: Tensor) -> Tensor:
    return product(inputs, weight, layer.base_layer.bias)


def _parts(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns W [out, in], and the two factors whose product is its update."""
    (down, (up,)), weight = LoraGroup([layer]).factors(dtype), layer.weight.to(dtype)
    return weight.T if isinstance(layer.base_layer, Conv1D) else weight, up.T, down


def _survives_rounding(layers: list[Any], dtype: torch.dtype) -> bool:
    """In 16 bits, a small update is rounded away, and the samples would then come from an older policy."""
    sums = []
    for layer in layers:
        weight, up, down = _parts(layer, dtype)
        weight, up = weight[:_SAMPLED_ROWS], up[:_SAMPLED_ROWS]
        update, change = (up @ down).float(), torch.addmm(weight, up, down).float() - weight.float()
        sums.append(torch.stack([(change * update).sum(), update.square().sum()]))
    surviving, intended = torch.stack(sums).sum(0)
    return bool(surviving >= _LEAST_SURVIVING * intended)
