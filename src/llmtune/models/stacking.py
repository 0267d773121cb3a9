"""A new LoRA on top of an earlier run's, saved as one adapter.

The earlier adapter stays frozen beside the new one. Merging it would round it away in 16-bit weights, and the
result would need that merged base. LoRAs add, so side by side in rank the two are one adapter for the
original base, which plain peft loads and which does not depend on the earlier run's files.
"""

import dataclasses
from collections.abc import Mapping

import torch
from peft import LoraConfig, PeftConfig, PeftModel, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from llmtune.errors import UsageError

NEW, EARLIER = "default", "earlier"
_PREFIX = "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_A, _B = ".lora_A.weight", ".lora_B.weight"


def require_stackable(lora: PeftConfig, weights: Mapping[str, Tensor], name: str) -> None:
    plain = isinstance(lora, LoraConfig) and not lora.target_parameters and not lora.alora_invocation_tokens
    if not plain or not all(key.endswith((_A, _B, _TOKEN_ROWS)) for key in weights):
        raise UsageError(
            f"{name} holds more than plain LoRA matrices, so a new adapter cannot be joined to it. Train it "
            "further with --adapter_name_or_path and its base as the model, or use --finetuning_type full."
        )


@torch.no_grad()
def write_token_rows(model: PreTrainedModel, lora: LoraConfig, weights: Mapping[str, Tensor]) -> list[int]:
    """Puts the earlier adapter's trained tokens into the base, and returns their ids."""
    indices, written = lora.trainable_token_indices, set()
    for key, rows in weights.items():
        if key.endswith(_TOKEN_ROWS):
            name = key.removeprefix(_PREFIX).removesuffix(_TOKEN_ROWS)
            ids = indices
            if isinstance(indices, dict):
                ids = next(ids for suffix, ids in indices.items() if name.endswith(suffix))
            weight = model.get_submodule(name).weight
            weight[ids] = rows.to(weight)
            written.update(ids)
    return sorted(written)


def attach_earlier(model: PeftModel, lora: LoraConfig, weights: Mapping[str, Tensor]) -> None:
    frozen = dataclasses.replace(lora, trainable_token_indices=None, lora_dropout=0.0, inference_mode=True)
    model.add_adapter(EARLIER, frozen)
    set_peft_model_state_dict(
        model, {key: weights[key] for key in weights if key.endswith((_A, _B))}, EARLIER
    )
    model.base_model.set_adapter([EARLIER, NEW])
    model.set_requires_grad(EARLIER, False)


def join(model: PeftModel, new_weights: Mapping[str, Tensor]) -> tuple[LoraConfig, dict[str, Tensor]]:
    """The new adapter's ranks come first and keep their scale, so that `new_part` restores them exactly."""
    new = model.peft_config[NEW]
    scale = new.lora_alpha / new.r
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    rank = new.r + max(layer.r.get(EARLIER, 0) for layer in layers.values())
    weights = dict(new_weights)
    for name, layer in layers.items():
        a = new_weights.get(name + _A, torch.zeros(new.r, layer.in_features)).float().cpu()
        b = new_weights.get(name + _B, torch.zeros(layer.out_features, new.r)).float().cpu()
        if EARLIER in layer.r:
            earlier_b = layer.lora_B[EARLIER].weight.detach().float().cpu() * (layer.scaling[EARLIER] / scale)
            a = torch.cat([a, layer.lora_A[EARLIER].weight.detach().float().cpu()])
            b = torch.cat([b, earlier_b], dim=1)
        weights[name + _A], weights[name + _B] = pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))
    targets = {name.removeprefix(_PREFIX) for name in layers}
    return dataclasses.replace(new, r=rank, lora_alpha=scale * rank, target_modules=targets), weights


def new_part(saved: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The leading block of each joined matrix."""
    return {key: saved[key][tuple(map(slice, tensor.shape))] for key, tensor in like.items()}
