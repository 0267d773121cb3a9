"""Finds a model's modules by the names that users give them."""

from collections.abc import Sequence
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from llmtune.distributed.sharding import size_of
from llmtune.errors import UsageError, did_you_mean
from llmtune.models import families


def without_peft(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """Returns the model inside peft's wrapper. Any LoRA layers are still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def has_prefix(model: nn.Module) -> bool:
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning


def prefix_length(model: PreTrainedModel | PeftModel) -> int:
    return model.active_peft_config.num_virtual_tokens if has_prefix(model) else 0


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the modules by name, without the towers of a multimodal model that no text reaches."""
    named = dict(model.named_modules())
    if model.config.get_text_config() is model.config:
        return named
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {name: module for name, module in named.items() if module in inside}


def select(model: PreTrainedModel, flag: str, names: Sequence[str]) -> dict[str, nn.Module]:
    """Finds modules by the ends of their names. Each name must match, or a typo would go untrained."""
    modules = text_modules(model)
    found: dict[str, nn.Module] = {}

    def ending_in(*ends: str) -> dict[str, nn.Module]:
        suffixes = tuple(f".{end}" for end in ends)
        return {name: module for name, module in modules.items() if f".{name}".endswith(suffixes)}

    for name in names:
        if not (
            matches := ending_in(name) or ending_in(*families.current_names(model.config.model_type, name))
        ):
            weighted = (path for path, module in modules.items() if list(module.parameters(recurse=False)))
            known = sorted({path.rpartition(".")[2] for path in weighted})
            raise UsageError(
                f"--{flag} {name} names no module of this model.{did_you_mean(name, known)} "
                f"It has: {', '.join(known)}."
            )
        found |= matches
    return found


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    lists = [module for module in text_modules(model).values() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UsageError("This model has no list of layers to choose from.")
    return max(lists, key=lambda layers: len(list(layers.parameters())))


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Counts the trained parameters, and all. Sharded and quantized weights count at their full size."""
    sizes = {}
    for weight in model.parameters():
        packed = getattr(weight, "quant_state", None)
        sizes[weight] = packed.shape.numel() if packed else size_of(weight)
    # GPTQ and AWQ keep their weights in buffers.
    names = [name.removesuffix(".qweight") for name, _ in model.named_buffers() if name.endswith(".qweight")]
    buffered: list[Any] = list(map(model.get_submodule, names))
    total = sum(sizes.values()) + sum(layer.in_features * layer.out_features for layer in buffered)
    return sum(size for weight, size in sizes.items() if weight.requires_grad), total
