"""Chooses the fused experts that a LoRA goes on and their rank, and names them for peft."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from llmtune.core.config.tuning_options import LoraOptions
from llmtune.models.experts import experts_per_token, fused_experts
from llmtune.models.kernels.experts import is_supported
from llmtune.models.modules import text_modules

# What users call the experts' two tensors, mostly after the layers that experts had before they were fused.
UP_NAMES, DOWN_NAMES = ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), ("down_proj", "w2")


def expert_tensors(model: PreTrainedModel, names: Sequence[str] | None = None) -> dict[str, nn.Parameter]:
    """Returns the experts' tensors that can be adapted, or those of them that the names stand for."""
    modules, found = text_modules(model), {}
    for key, weight in fused_experts(model).items():
        path, _, leaf = key.rpartition(".")
        if path in modules and is_supported(modules[path]) and leaf in UP_NAMES + DOWN_NAMES:
            path = path.replace(".base_layer", "")
            aliases = [path, *(f"{path}.{name}" for name in (UP_NAMES if leaf in UP_NAMES else DOWN_NAMES))]
            if names is None or any(f".{alias}".endswith(f".{name}") for alias in aliases for name in names):
                found[f"{path}.{leaf}"] = weight
    return found


def expert_rank(options: LoraOptions, config: PreTrainedConfig) -> int:
    """By default, the experts that a token passes through share `--lora_rank` among them."""
    if options.lora_expert_rank is not None:
        return options.lora_expert_rank
    return max(options.lora_rank // max(experts_per_token(config), 1), 1)


def in_picked_layers(lora: LoraConfig, key: str) -> bool:
    """Applies `layers_to_transform` and `exclude_modules`, which peft does only to modules."""
    return all(
        check_target_module_exists(dataclasses.replace(lora, target_modules={name.rpartition(".")[2]}), name)
        for name in (key, key.rpartition(".")[0])
    )


def target_experts(lora: LoraConfig, model: PreTrainedModel, keys: Collection[str], rank: int) -> None:
    """Adds the tensors to peft's config. Their scale is the other layers', since servers know only one."""
    everything = fused_experts(model)
    lora.target_parameters = short_names(keys, everything)
    # A saved config has its patterns sorted, so none may overlap with a user's.
    ranked = [key for key in keys if rank != lora.r and not _has_pattern(lora.rank_pattern, key)]
    scaled = [key for key in ranked if not _has_pattern(lora.alpha_pattern, key)]
    alpha = lora.lora_alpha * (rank / lora.r) ** (0.5 if lora.use_rslora else 1)
    lora.rank_pattern = lora.rank_pattern | dict.fromkeys(short_names(ranked, everything), rank)
    lora.alpha_pattern = lora.alpha_pattern | dict.fromkeys(short_names(scaled, everything), alpha)


def short_names(keys: Collection[str], everything: Iterable[str]) -> list[str]:
    """Returns names such as `experts.down_proj`, unless they would take in other tensors than `keys`."""
    suffixes = {".".join(key.split(".")[-2:]) for key in keys}
    covered = {key for key in everything if key.endswith(tuple(suffixes))}
    return sorted(suffixes if covered == set(keys) else keys)


def _has_pattern(patterns: Collection[str], key: str) -> bool:
    return get_pattern_key(patterns, key) in patterns
