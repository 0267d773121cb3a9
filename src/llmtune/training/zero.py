"""What the trainer does differently with a DeepSpeed engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from llmtune.distributed import sharding
from llmtune.models.placement import cast
from llmtune.models.scorer import Scorer


def model_for_engine(scorer: Scorer, frozen: Sequence[nn.Module]) -> Scorer:
    """Under ZeRO-3 it is a second module tree on the same weights.

    The engine's hooks need every rank to make the same calls. Evaluation and rollouts do not, and so run on
    the first tree, which never gets those hooks.
    """
    cast(scorer.parameters(), scorer.placement.precision.compute)
    if not scorer.placement.zero3:
        return scorer
    from deepspeed import zero

    for model in frozen:
        sharding.shard_ends(model)
    twin = sharding.copy_tree(scorer, keep=[*scorer.parameters(), *scorer.buffers()])
    if twin.chunked_head and not twin.values_only:  # it reads these outside their module, in both passes
        for weight in twin.lm.get_output_embeddings().parameters():
            zero.register_external_parameter(twin, weight)
    for layer in twin.modules():
        if isinstance(layer, LoraLayer) and any(layer.use_dora.values()):  # it takes their norm itself
            for weight in layer.parameters():
                zero.register_external_parameter(layer, weight)
    return twin


def save_engine(engine: Any, folder: Path) -> None:
    """Each rank's share of the master weights and the optimizer's state."""
    engine.save_checkpoint(str(folder), exclude_frozen_parameters=True)


def load_engine(engine: Any, folder: str) -> None:
    deepspeed_load_checkpoint(engine, folder, load_module_strict=False)  # the frozen weights are not there
