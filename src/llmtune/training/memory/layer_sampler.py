"""Runs only one layer of each kind in a trace, and counts it for all the others of that kind."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.models.modules import decoder_layers
from llmtune.training.memory.meter import Meter

_WARM_UP = 2  # the first layers are like no later one: the embeddings stay alive, and offloading lags


class LayerSampler:
    """Each layer begins a stretch of the meter in both passes, and the layers of a kind have one label."""

    def __init__(self, lm: PreTrainedModel) -> None:
        self._layers = decoder_layers(lm)
        types = getattr(lm.config.get_text_config(), "layer_types", None) or []
        self._kinds = [
            (_signature(layer), *types[index : index + 1], min(index, _WARM_UP))
            for index, layer in enumerate(self._layers)
        ]

    @property
    def sampled(self) -> list[nn.Module]:
        """Returns the first layer of each kind. Any other that has to run borrows that one's weights."""
        return [self._layers[self._kinds.index(kind)] for kind in dict.fromkeys(self._kinds)]

    @contextmanager
    def sampling(self, meter: Meter) -> Iterator[None]:
        layers, extra_outputs = list(self._layers), dict[Hashable, int | None]()

        def run(index: int, states: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_checkpointed = getattr(layers[index], "gradient_checkpointing", False)
            kind = self._kinds[index], torch.is_grad_enabled(), states.requires_grad, is_checkpointed
            is_repeat = kind in extra_outputs
            meter.begin((kind, "forward"), is_repeat)
            if not is_repeat:
                layer: Any = layers[self._kinds.index(self._kinds[index])]
                with _checkpointed(layer, is_checkpointed):
                    output = layer(states, *args, **kwargs)
                is_bare = isinstance(output, Tensor)
                states, extra_outputs[kind] = (output, None) if is_bare else (output[0], len(output) - 1)
            states = _OnBackward.apply(states, partial(meter.begin, (kind, "backward"), is_repeat))
            if index == len(layers) - 1:
                meter.begin(None)
            return states if (count := extra_outputs[kind]) is None else (states, *[None] * count)

        for index, layer in enumerate(layers):
            self._layers[index] = _StandIn(layer, partial(run, index))
        try:
            yield
        finally:
            for index, layer in enumerate(layers):
                self._layers[index] = layer


class _StandIn(nn.Module):
    """Has the attributes of a layer, some of which a model reads before it calls that layer."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.forward = layer, forward

    def __getattr__(self, name: str) -> Any:
        layer = super().__getattr__("layer")
        return layer if name == "layer" else getattr(layer, name)


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, call: Callable[[], None]) -> Tensor:
        ctx.call = call
        return states.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.call()
        return gradient, None


@contextmanager
def _checkpointed(layer: Any, is_on: bool) -> Iterator[None]:
    was_on, layer.gradient_checkpointing = getattr(layer, "gradient_checkpointing", False), is_on
    try:
        yield
    finally:
        layer.gradient_checkpointing = was_on


def _signature(layer: nn.Module) -> Hashable:
    """Takes in the weights, and the switches by which layers with the same weights may differ."""
    weights = [(weight.shape, weight.requires_grad) for weight in layer.parameters()]
    settings = (value for module in (layer, *layer.children()) for value in vars(module).values())
    return *weights, *(value for value in settings if isinstance(value, bool | str))
