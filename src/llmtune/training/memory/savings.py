"""Lists the ways to hold fewer activations. Each costs time, and none changes the gradient."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from llmtune.core import compat
from llmtune.models.modules import decoder_layers
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.memory.offload import Offloader


class Savings(NamedTuple):
    checkpointed_layers: int = 0  # the first ones, because the last are freed before any recomputing starts
    offloads: bool = False  # the inputs of those layers wait on the host
    tile_tokens: int = 0  # the most that go through an MLP at once, or 0 for all

    def apply(
        self,
        model: ModelWrapper,
        frozen: Sequence[nn.Module],
        device: torch.device,
        options: Mapping[str, Any],
    ) -> None:
        """`options` are those of torch's `checkpoint`, and transformers' `every_n_layers`."""
        for wrapper in (model, model.critic, *frozen):
            if isinstance(wrapper, ModelWrapper):
                wrapper.tile_tokens = self.tile_tokens
        if not (self.checkpointed_layers and model.lm.supports_gradient_checkpointing):
            return
        unchanged = len(decoder_layers(model.lm)) - self.checkpointed_layers
        for trained in filter(None, (model, model.critic)):
            compat.enable_activation_checkpointing(trained.lm, options)
            layers: list[Any] = list(decoder_layers(trained.lm))
            for layer in layers[max(len(layers) - unchanged, 0) :]:
                layer.gradient_checkpointing = False
            if self.offloads:
                compat.wrap_checkpointing(layers, Offloader(pin_memory=device.type != "cpu"))

    def describe(self, layers: int) -> list[str]:
        count = self.checkpointed_layers
        phrases = {
            f"activation checkpointing in {count} of {layers} layers": count,
            "checkpoints offloaded to the host": self.offloads,
            f"MLPs in tiles of {self.tile_tokens:,} tokens": self.tile_tokens,
        }
        return [phrase for phrase, is_on in phrases.items() if is_on]


def checkpointing_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out transformers' `offload`, which llmtune does itself."""
    options = flags.get("activation_checkpointing_kwargs") or {}
    return {name: value for name, value in options.items() if name != "offload"}
