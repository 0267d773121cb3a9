"""Lists every use of a library's private names, and every difference between the supported versions.

ruff's SLF001 keeps private attributes out of the other modules. Two further uses cannot live here:

- `models/loading/expert_quantizer.py` overrides the underscored hooks of transformers' quantizer class.
- `distributed/engine.py` sets `found_inf` on torch's fused optimizer, as torch's own gradient scaler does.
"""

import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any

import jinja2
import torch
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
)
from transformers.utils import cached_file, chat_template_utils


def enable_activation_checkpointing(model: PreTrainedModel, options: Mapping[str, Any]) -> None:
    """Calls transformers' switch, which older releases name after gradients."""
    keywords = dict(options)
    own = {name: keywords.pop(name) for name in ("every_n_layers", "offload") if name in keywords}
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(keywords or None, **own)


def sanitizes_control_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Older releases of transformers have no such switch."""
    return getattr(tokenizer, "sanitize_control_tokens", False)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def experts_implementation(config: PreTrainedConfig) -> str | None:
    return config._experts_implementation


def flash_implementations(kind: type[PreTrainedModel] | None) -> list[str] | None:
    """Returns the flash kernels that a class of model is limited to, if it is."""
    return getattr(kind, "_compatible_flash_implementations", None)


def can_replace_attention(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def detach_from_model_config(generation: GenerationConfig) -> None:
    """Keeps transformers from taking the stop tokens from config.json again."""
    generation._from_model_config = False


def mend_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Replaces the old `_pad` of a model's own code, which rejects `padding_side` on every call."""
    if "padding_side" not in inspect.signature(tokenizer._pad).parameters:
        tokenizer._pad = MethodType(PreTrainedTokenizerBase._pad, tokenizer)


def compile_template(text: str) -> jinja2.Template:
    """Compiles a chat template in the sandbox that transformers renders it in."""
    return chat_template_utils._compile_jinja_template(text)


def cached_file_or_none(repository: str, name: str, **options: Any) -> str | None:
    return cached_file(repository, name, _raise_exceptions_for_missing_entries=False, **options)


def use_one_gpu(args: TrainingArguments) -> None:
    """Keeps the batch sizes that callbacks and trackers read from being multiplied for DataParallel."""
    args._n_gpu = min(args.n_gpu, 1)


def fingerprint_or_self(data: Any) -> Any:
    """Returns the hash that a `datasets.Dataset` keeps of its content, and any other data as it is."""
    return getattr(data, "_fingerprint", data)


def base_of_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def rendezvous_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
