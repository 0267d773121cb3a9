"""Chooses how many tokens go through the model at once, and whether activations are recomputed."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from llmtune.models.placement import Placement
from llmtune.models.precision import Precision
from llmtune.models.scorer import Scorer
from llmtune.models.sharding import size_of

logger = logging.getLogger(__name__)

# Beyond these, longer rows only take more memory: the matrix products already run at full speed.
_CPU_TOKENS, _GPU_TOKENS = 512, 16384
_QUANTIZED_TOKENS = 2048  # every row pays for unpacking all the weights, twice
# The estimate below is rough, and allocators fragment.
_USABLE_SHARE = 0.6


class Shares(NamedTuple):
    """What a device holds of each, as a multiple of what one process alone would."""

    weights: float = 1
    gradients: float = 1
    optimizer: float = 1


def plan_memory(
    scorer: Scorer,
    frozen: Sequence[nn.Module],
    longest: int,
    asked: bool | None,
    shares: Shares,
    shared: int = 0,
    undivided: int = 0,
) -> tuple[int, bool]:
    """The token budget, and whether to checkpoint activations, which the user may have `asked` for."""
    held = {weight for module in (scorer, *frozen) for weight in module.parameters()}  # shared ones once
    training = shares.gradients + 2 * shares.optimizer  # Adam has two moments
    taken = sum(
        size_of(weight) * weight.element_size() * (shares.weights + training * weight.requires_grad)
        for weight in held
        if weight.device == scorer.lm.device
    )
    models = 2 if scorer.critic else 1
    return choose(scorer.lm, scorer.placement, taken, models, longest, asked, shared, undivided)


def choose(
    model: PreTrainedModel,
    placement: Placement,
    taken: float,
    models: int,
    longest: int,
    asked: bool | None,
    shared: int,
    undivided: int = 0,
) -> tuple[int, bool]:
    """As `plan_memory`, given the bytes that weights have `taken`, and the `models` that a row passes."""
    config, device, precision = model.config.get_text_config(), placement.device, placement.precision
    room = _USABLE_SHARE * max(device_memory(device) - taken, 0) / models

    checkpointing, undivided = bool(asked), max(undivided, longest)
    too_long = undivided * bytes_per_token(config, precision, False) > room
    if asked is None and too_long and model.supports_gradient_checkpointing:
        checkpointing = True
        logger.info("Activation checkpointing is on, so that an example of %d tokens fits.", undivided)
    fits = int(room / bytes_per_token(config, precision, checkpointing))
    enough = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
    if getattr(model, "is_quantized", False):
        enough = max(enough, _QUANTIZED_TOKENS)
    # Sequences share a prefix only within a row, so a long one calls for room to put several under it.
    wanted = max(enough, longest + 2 * shared)
    return max(min(wanted, fits), longest), checkpointing


def bytes_per_token(
    config: PreTrainedConfig, precision: Precision, checkpointing: bool, is_fused: bool = False
) -> int:
    """What a transformer keeps for the backward pass. The budget does not count on a fused MLP."""
    hidden, layers = getattr(config, "hidden_size", 1024), getattr(config, "num_hidden_layers", 32)
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * (getattr(config, "moe_intermediate_size", None) or inner)
    numbers = 12 * hidden + (2 if is_fused else 5) * inner
    layer = numbers * precision.compute.itemsize + 8 * hidden  # norms work in fp32
    return layers * hidden * 4 + 2 * layer if checkpointing else layers * layer


def device_memory(device: torch.device) -> int:
    """All of it rather than what is free, so that one command always makes the same rows."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = Path("/sys/fs/cgroup/memory.max")  # a container may have less than its host
    allowed = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    total = min(total, int(allowed)) if allowed.isdigit() else total
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
