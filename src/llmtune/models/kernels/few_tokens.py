"""Speeds up a CPU's linear layers for the few tokens of a decoding step, with prepacked weights.

A library lays a weight out anew for every product, which for few tokens can take as long as the product.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llmtune.core import compat
from llmtune.models.kernels import onednn
from llmtune.models.kernels.fusing import Forwards, replacing, same_input_groups
from llmtune.models.kernels.lora import LoraGroup, SameInput, compute_type, is_plain_lora, joined
from llmtune.models.modules import text_modules, without_peft

_STEPS_WORTH_A_COPY = 32
_MERGED_TYPES = (torch.float32,)  # in 16 bits, merging would round a small update away


class PrepackedLayers(SameInput):
    """Computes layers that read the same input in one product.

    LoRA that is not merged takes a second one, as x W' + (x A') B' is [x, x A'] [W, B]'.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        super().__init__()
        bases = list(map(_base_of, layers))
        weight, self._down, self._bias = joined([base.weight.to(dtype) for base in bases]), None, None
        if bases[0] is not layers[0]:
            down, ups = LoraGroup(layers).factors(dtype)
            up = torch.block_diag(*ups).T
            if dtype in _MERGED_TYPES:
                weight = weight.addmm(up, down)
            else:
                weight, self._down = torch.cat([weight, up], dim=1), compat.onednn_prepacked(down)
        self._weight, self._sizes = compat.onednn_prepacked(weight), [base.out_features for base in bases]
        if any(base.bias is not None for base in bases):
            biases = [torch.zeros(base.out_features) if base.bias is None else base.bias for base in bases]
            self._bias = torch.cat([bias.to(dtype) for bias in biases])
        self._dtype = dtype

    def layer_forward(self, index: int, layer: nn.Module, inputs: Tensor) -> Tensor:
        if compute_type(inputs) != self._dtype or not inputs.numel():  # a router may insist on fp32
            return type(layer).forward(layer, inputs)
        return self.output(index, inputs)

    def _outputs(self, inputs: Tensor) -> Sequence[Tensor]:
        inputs = inputs.to(self._dtype)
        if self._down is not None:
            inputs = torch.cat([inputs, compat.onednn_linear(inputs, self._down, None)], dim=-1)
        outputs = compat.onednn_linear(inputs, self._weight, self._bias)
        return [output.contiguous() for output in outputs.split_with_sizes(self._sizes, -1)]


@contextmanager
def prepacking(model: Any, dtype: torch.dtype, steps: int, room: float) -> Iterator[None]:
    """Prepacks for the block, if that pays within `steps` and fits in `room` bytes. It has no gradients."""
    groups, forwards = [], Forwards()
    if steps >= _STEPS_WORTH_A_COPY and model.device.type == "cpu" and onednn.takes(dtype):
        modules = dict.fromkeys([without_peft(model), *text_modules(model).values()])
        parents = [module for module in modules if not is_plain_lora(module)]
        groups = [*same_input_groups(parents, _is_adapted), *same_input_groups(parents, _is_dense)]
    if sum(layer.weight.numel() for layers in groups for layer in layers) * dtype.itemsize <= room:
        for layers in groups:
            packed = PrepackedLayers(layers, dtype)
            forwards |= {layer: partial(packed.layer_forward, index) for index, layer in enumerate(layers)}
    with replacing(forwards):
        yield


def _base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _is_adapted(layer: Any) -> bool:
    return is_plain_lora(layer) and _is_dense(layer.base_layer)


def _is_dense(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
    return is_plain and "forward" not in vars(layer) and layer.weight.numel() >= onednn.SMALLEST_WEIGHT
