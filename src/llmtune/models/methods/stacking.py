"""Trains a LoRA on top of earlier ones, and saves them all as one adapter.

An earlier adapter stays frozen beside the new one. Merging it would round it away in 16-bit weights, and the
result would need that merged base. LoRAs add, so side by side in rank they are one adapter for the original
base, which plain peft loads and which does not depend on the earlier run's files.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import torch
from peft import LoraConfig, PeftConfig, PeftModel, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from llmtune.models.loading.nesting import IN_PEFT

NEW, EARLIER = "default", "earlier"  # the second is numbered
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_A, _B = ".lora_A.weight", ".lora_B.weight"
_EXPERTS = re.compile(r"(\D*experts\.|\.\*\\\.)?(gate_up_proj|up_proj|down_proj)")  # of all layers


def rewrites_base(lora: PeftConfig) -> bool:
    """Tells whether the adapter changes the base when it starts, as PiSSA and similar methods do."""
    return getattr(lora, "init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva")


def is_stackable(lora: PeftConfig, keys: Collection[str]) -> bool:
    if not isinstance(lora, LoraConfig) or rewrites_base(lora):
        return False
    # peft stacks adapters only if they target the same tensors, so that must be both of all experts, or none.
    tensors = lora.target_parameters or ()
    is_partial = len(tensors) not in (0, 2) or not all(map(_EXPERTS.fullmatch, tensors))
    more = is_partial or lora.alora_invocation_tokens or lora.layer_replication
    return not more and all(key.endswith((_A, _B, _TOKEN_ROWS)) for key in keys)


def has_layer_patterns(lora: LoraConfig) -> bool:
    """Tells whether layers other than the experts have a rank or a scale of their own."""
    patterns = {*lora.rank_pattern, *lora.alpha_pattern}
    return not all(_EXPERTS.fullmatch(name) and re.search("experts|\\.gate_up", name) for name in patterns)


def token_ids(lora: PeftConfig) -> set[int]:
    """Returns the ids of the tokens whose embeddings the adapter trains."""
    rows = getattr(lora, "trainable_token_indices", None) or []
    return set().union(*rows.values()) if isinstance(rows, dict) else set(rows)


def is_stacked(model: PeftModel) -> bool:
    return any(name.startswith(EARLIER) for name in model.peft_config)


@torch.no_grad()
def write_token_rows(model: PreTrainedModel, lora: LoraConfig, weights: Mapping[str, Tensor]) -> list[int]:
    """Puts the earlier adapter's trained tokens into the base, and returns their ids."""
    indices, written = lora.trainable_token_indices, set()
    for key, rows in weights.items():
        if key.endswith(_TOKEN_ROWS):
            name = key.removeprefix(IN_PEFT).removesuffix(_TOKEN_ROWS)
            ids = indices
            if isinstance(indices, dict):
                ids = next(ids for suffix, ids in indices.items() if name.endswith(suffix))
            weight = model.get_submodule(name).weight
            weight[ids] = rows.to(weight)
            written.update(ids)
    return sorted(written)


def attach_earlier(model: PeftModel, lora: LoraConfig, weights: Mapping[str, Tensor]) -> bool:
    """Adds an earlier adapter, frozen, and returns whether it fits the model."""
    name = f"{EARLIER}{len(model.peft_config)}"
    frozen = dataclasses.replace(lora, trainable_token_indices=None, lora_dropout=0.0, inference_mode=True)
    if lora.target_parameters:  # peft wants them spelt alike
        frozen.target_parameters = _target_parameters(model) or lora.target_parameters
    try:
        model.add_adapter(name, frozen)
        loaded = set_peft_model_state_dict(
            model, {key: weights[key] for key in weights if key.endswith((_A, _B))}, name
        )
    except (ValueError, RuntimeError):
        return False
    model.base_model.set_adapter(list(model.peft_config))
    model.set_requires_grad([adapter for adapter in model.peft_config if adapter != NEW], False)
    return not loaded.unexpected_keys and not any(f".{name}." in key for key in loaded.missing_keys)


def join(model: PeftModel, new_weights: Mapping[str, Tensor]) -> tuple[LoraConfig, dict[str, Tensor]]:
    """Joins the adapters. The new one's ranks come first and keep their scale, so `new_part` is exact."""
    new = model.peft_config[NEW]
    scale = new.lora_alpha / (new.r**0.5 if new.use_rslora else new.r)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    linear = {name: layer for name, layer in layers.items() if not isinstance(layer, ParamWrapper)}
    rank = new.r + max((sum(layer.r.values()) - layer.r.get(NEW, 0) for layer in linear.values()), default=0)
    patterns = {name: _pattern(name, layer) for name, layer in layers.items() if name not in linear}
    weights, ranks, alphas = dict(new_weights), dict[str, int](), {}
    for name, pattern in patterns.items():
        ranks[pattern] = max(ranks.get(pattern, 0), sum(layers[name].r.values()))
    for name, layer in layers.items():
        layer_scale, layer_rank = layer.scaling.get(NEW, scale), rank
        if name in patterns:
            layer_rank = ranks[patterns[name]]
            alphas[patterns[name]] = layer_scale * layer_rank
        earlier = [adapter for adapter in layer.r if adapter != NEW]
        a = [layer.lora_A[adapter].weight.detach().float() for adapter in earlier]
        b = [
            layer.lora_B[adapter].weight.detach().float() * (layer.scaling[adapter] / layer_scale)
            for adapter in earlier
        ]
        if NEW in layer.r:
            a, b = [new_weights[name + _A], *a], [new_weights[name + _B], *b]
        weights[name + _A], weights[name + _B] = _side_by_side(a, b, layer_rank, _experts_in(layer))
    joined = dataclasses.replace(
        new,
        r=rank,
        lora_alpha=scale * rank,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        use_rslora=False,
        target_modules={name.removeprefix(IN_PEFT) for name in linear},
        target_parameters=_target_parameters(model),
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    )
    if joined.target_parameters:  # or peft would refuse it
        joined.lora_dropout = 0.0
    return joined, weights


def new_part(model: PeftModel, saved: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the new adapter's part of each joined matrix, which is its leading ranks."""
    parts = {}
    for key, tensor in like.items():
        experts = _experts_in(model.get_submodule(key.removesuffix(_A))) if key.endswith(_A) else 1
        by_expert = saved[key].unflatten(0, (experts, -1))
        parts[key] = by_expert[:, : len(tensor) // experts, : tensor.shape[1]].flatten(0, 1)
    return parts


def _side_by_side(a: Sequence[Tensor], b: Sequence[Tensor], rank: int, experts: int) -> tuple[Tensor, Tensor]:
    """Joins each A [experts x rank, in] and each B [out, rank x experts], and fills them up to `rank`."""
    joined_a = torch.cat([part.float().cpu().unflatten(0, (experts, -1)) for part in a], dim=1)
    joined_b, spare = torch.cat([part.float().cpu() for part in b], dim=1), rank - joined_a.shape[1]
    return pad(joined_a, (0, 0, 0, spare)).flatten(0, 1), pad(joined_b, (0, spare * experts))


def _pattern(name: str, layer: ParamWrapper) -> str:
    return f"{name.replace('.base_layer', '').rpartition('.')[2]}.{layer.parameter_name}"


def _experts_in(layer: object) -> int:
    return layer.num_experts if isinstance(layer, ParamWrapper) else 1


def _target_parameters(model: PeftModel) -> list[str] | None:
    return next(filter(None, (lora.target_parameters for lora in model.peft_config.values())), None)
