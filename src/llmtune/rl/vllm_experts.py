"""Lays out a LoRA on fused experts as vLLM reads it, which for most models is one expert at a time."""

import dataclasses
import re
from collections.abc import Mapping

from peft import LoraConfig, PeftModel
from peft.tuners.lora import ParamWrapper
from torch import Tensor

_READ_FUSED = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe")
_NAMES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_MIXTRAL_NAMES = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_LIKE_MIXTRAL = ("mixtral", "minimax_m2", "phimoe", "lfm2_moe")
_FUSED_KEY = re.compile(r"(.*\.experts)(\.base_layer)?\.lora_A\.weight")


def for_vllm(
    model: PeftModel, lora: LoraConfig, weights: Mapping[str, Tensor]
) -> tuple[LoraConfig, dict[str, Tensor]]:
    """Takes the model's adapter as it is saved, on both tensors of the experts or on neither."""
    family, weights = model.config.model_type, dict(weights)
    if not lora.target_parameters or family in _READ_FUSED:
        return lora, weights
    outer = next(layer for layer in model.modules() if isinstance(layer, ParamWrapper))
    names = _MIXTRAL_NAMES if family in _LIKE_MIXTRAL else _NAMES
    ranks, alphas = {}, {}
    for match in filter(None, map(_FUSED_KEY.fullmatch, list(weights))):
        layer, path = outer.base_layer if match[2] else outer, match[1]
        a = weights.pop(match[0]).unflatten(0, (layer.num_experts, -1))
        b = weights.pop(match[0].replace("lora_A", "lora_B")).unflatten(1, a.shape[1::-1]).permute(2, 1, 0)
        if not hasattr(layer.get_base_layer(), "is_transposed"):  # peft swaps Llama 4's factors
            a, b = b, a
        if family in _LIKE_MIXTRAL:
            path = path.replace(".mlp.", ".block_sparse_moe.")
        parts = names[layer.parameter_name]
        scale = layer.scaling.get(model.active_adapter) or _scale(lora.lora_alpha, lora.r, lora)
        for name, part in zip(parts, b.chunk(len(parts), dim=2), strict=True):
            pattern, rank = rf"experts\.\d+\.{name}", a.shape[1]
            ranks[pattern], alphas[pattern] = rank, scale / _scale(1, rank, lora)
            for expert, (down, up) in enumerate(zip(a, part, strict=True)):
                weights[f"{path}.{expert}.{name}.lora_A.weight"] = down.clone().contiguous()
                weights[f"{path}.{expert}.{name}.lora_B.weight"] = up.T.clone().contiguous()
    patterns = {"rank_pattern": lora.rank_pattern | ranks, "alpha_pattern": lora.alpha_pattern | alphas}
    return dataclasses.replace(lora, **patterns), weights


def _scale(alpha: float, rank: int, lora: LoraConfig) -> float:
    return alpha / (rank**0.5 if lora.use_rslora else rank)
