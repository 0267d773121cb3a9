"""Trains a LoRA on top of earlier ones, and saves them all as one adapter.

An earlier adapter stays frozen beside the new one. Merging it would round it away in 16-bit weights, and the
result would need that merged base. LoRAs add, so side by side in rank they are one adapter for the original
base, which plain peft loads and which does not depend on the earlier run's files.
"""

import dataclasses
from collections.abc import Collection, Mapping

import torch
from peft import LoraConfig, PeftConfig, PeftModel, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from llmtune.models.loading.nesting import IN_PEFT

NEW, EARLIER = "default", "earlier"  # the second is numbered
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_A, _B = ".lora_A.weight", ".lora_B.weight"


def rewrites_base(lora: PeftConfig) -> bool:
    """Tells whether the adapter changes the base when it starts, as PiSSA and similar methods do."""
    return getattr(lora, "init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva")


def is_stackable(lora: PeftConfig, keys: Collection[str]) -> bool:
    if not isinstance(lora, LoraConfig) or rewrites_base(lora):
        return False
    more = lora.target_parameters or lora.alora_invocation_tokens or lora.layer_replication
    return not more and all(key.endswith((_A, _B, _TOKEN_ROWS)) for key in keys)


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
    rank = new.r + max(sum(layer.r.values()) - layer.r.get(NEW, 0) for layer in layers.values())
    weights = dict(new_weights)
    for name, layer in layers.items():
        a = new_weights.get(name + _A, torch.zeros(new.r, layer.in_features)).float().cpu()
        b = new_weights.get(name + _B, torch.zeros(layer.out_features, new.r)).float().cpu()
        for earlier in (adapter for adapter in layer.r if adapter != NEW):
            earlier_b = layer.lora_B[earlier].weight.detach().float().cpu() * (layer.scaling[earlier] / scale)
            a = torch.cat([a, layer.lora_A[earlier].weight.detach().float().cpu()])
            b = torch.cat([b, earlier_b], dim=1)
        weights[name + _A], weights[name + _B] = pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))
    joined = dataclasses.replace(
        new,
        r=rank,
        lora_alpha=scale * rank,
        use_rslora=False,
        target_modules={name.removeprefix(IN_PEFT) for name in layers},
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    )
    return joined, weights


def new_part(saved: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the new adapter's part of each joined matrix, which is its leading block."""
    return {key: saved[key][tuple(map(slice, tensor.shape))] for key, tensor in like.items()}
