"""Chooses how many tokens go through the model at once, and how many layers recompute their activations."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from llmtune.distributed.memory import device_memory
from llmtune.distributed.sharding import size_of
from llmtune.models.placement import Placement
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.memory import activations
from llmtune.training.memory.activations import Footprint, bytes_per_token

logger = logging.getLogger(__name__)

# Beyond these, larger micro-batches only take more memory: matrix products already run at full speed.
_CPU_TOKENS, _GPU_TOKENS = 512, 16384
_GPU_NUMBERS = 2**24  # in a micro-batch's hidden states, so a wide model needs fewer tokens
_FEWEST_GPU_TOKENS = 4096
_QUANTIZED_TOKENS = 1024  # each micro-batch dequantizes all the weights twice, and more would cost memory
# The general estimate is rough, and allocators fragment. On the lean path it counts the very tensors.
_USABLE_SHARE, _LEAN_SHARE = 0.6, 0.85
_GPU_WORKSPACE = 500_000_000  # a slice of logits, an unpacked weight, and cuBLAS


class Shares(NamedTuple):
    """Says how much of each a device holds, as a multiple of what a lone process would."""

    weights: float = 1
    gradients: float = 1
    optimizer: float = 1


@dataclass(frozen=True)
class Memory:
    """Describes a device's memory. Weights have `taken` some bytes, and a pass runs through `models`."""

    model: PreTrainedModel
    placement: Placement
    taken: float
    models: int
    longest: int  # tokens in a sequence
    footprint: Footprint

    @classmethod
    def of(
        cls,
        model: ModelWrapper,
        frozen: Sequence[nn.Module],
        longest: int,
        shares: Shares,
        footprint: Footprint,
    ) -> "Memory":
        weights = {
            weight for module in (model, *frozen) for weight in module.parameters()
        }  # shared ones once
        training = shares.gradients + 2 * shares.optimizer  # Adam has two moments
        taken = sum(
            size_of(weight) * weight.element_size() * (shares.weights + training * weight.requires_grad)
            for weight in weights
            if weight.device == model.lm.device
        )
        return cls(model.lm, model.placement, taken, 2 if model.critic else 1, longest, footprint)

    @property
    def layers(self) -> int:
        return activations.layer_count(self.model.config.get_text_config())

    def choose(self, requested: bool | None, shared: int, undivided: int) -> tuple[int, bool]:
        """Returns the token budget, and whether to checkpoint, which the user may have `requested`."""
        checkpointing, undivided = bool(requested), max(undivided, self.longest)
        # A prefix is shared only within a micro-batch, so a long one needs room for several sequences.
        wanted = max(self._enough_tokens(), self.longest + 2 * shared)
        too_long = undivided * self.per_token(0) > self._room()
        if requested is None and too_long and self.model.supports_gradient_checkpointing:
            logger.info("Activation checkpointing is on, so that an example of %d tokens fits.", undivided)
            checkpointing, wanted = True, undivided  # more tokens would need more layers recomputed
        fits = int(self._room() / self.per_token(self.layers if checkpointing else 0))
        return max(min(wanted, fits), self.longest), checkpointing

    def layers_to_checkpoint(self, tokens: int) -> int:
        """Returns the fewest layers that make room for that many tokens, or all if no number does."""
        enough = (count for count in range(self.layers) if tokens * self.per_token(count) <= self._room())
        return next(enough, self.layers)

    def per_token(self, checkpointed: int, is_cautious: bool = True) -> float:
        """Estimates a token's activations in one model. The budget does not count on a fused MLP alone."""
        config, precision = self.model.config.get_text_config(), self.placement.precision

        def estimate(checkpointing: bool) -> int:
            if self.footprint.is_lean:
                return activations.lean_bytes_per_token(config, precision, checkpointing)
            keys = self.longest if self.footprint.is_quadratic else 0
            weights = activations.attention_weight_bytes(config, precision, checkpointing, keys)
            if is_cautious:
                return weights + bytes_per_token(config, precision, checkpointing)
            return weights + bytes_per_token(config, precision, checkpointing, self.footprint.is_fused)

        share = checkpointed / self.layers
        return (1 - share) * estimate(False) + share * estimate(True)

    def _room(self) -> float:
        free = device_memory(self.placement.device) - self.taken
        usable = _LEAN_SHARE * (free - _GPU_WORKSPACE) if self.footprint.is_lean else _USABLE_SHARE * free
        return max(usable, 0) / self.models

    def _enough_tokens(self) -> int:
        config = self.model.config.get_text_config()
        if self.placement.device.type == "cpu":
            return _QUANTIZED_TOKENS if getattr(self.model, "is_quantized", False) else _CPU_TOKENS
        if activations.experts_per_token(config):  # each sees only a few of a micro-batch's tokens
            return _GPU_TOKENS
        return min(max(_GPU_NUMBERS // activations.hidden_size(config), _FEWEST_GPU_TOKENS), _GPU_TOKENS)
