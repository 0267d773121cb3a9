"""Holds every use of a library's private names, and every difference between the supported versions.

ruff's SLF001 keeps private attributes out of the other modules.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments


def enable_activation_checkpointing(model: PreTrainedModel, options: Mapping[str, Any]) -> None:
    """Calls transformers' switch, which older releases name after gradients."""
    keywords = dict(options)
    own = {name: keywords.pop(name) for name in ("every_n_layers", "offload") if name in keywords}
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(keywords or None, **own)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def can_replace_attention(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def use_one_gpu(args: TrainingArguments) -> None:
    """Keeps the batch sizes that callbacks and trackers read from being multiplied for DataParallel."""
    args._n_gpu = min(args.n_gpu, 1)
