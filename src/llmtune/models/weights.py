"""Writes a model's trained weights in PEFT's or transformers' format, and reads them back."""

import dataclasses
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from llmtune.errors import UsageError
from llmtune.models import stacking, value_head
from llmtune.models.scorer import Scorer
from llmtune.models.source import Location

CRITIC = "critic.safetensors"


def saved_parameters(scorer: Scorer) -> list[torch.nn.Parameter]:
    """An earlier adapter is frozen, but is saved as part of the new one."""
    return [weight for name, weight in scorer.named_parameters() if weight.requires_grad or ".lora_" in name]


def save_weights(scorer: Scorer, folder: Path, base: Location | None) -> None:
    """`base` is where an adapter's base is to be found."""
    if scorer.value_head:
        scorer.value_head.save(folder)
    if scorer.critic:
        save_file(_trained(scorer.critic), folder / CRITIC)
    model = scorer.lm
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    assert base is not None
    lora, weights = model.active_peft_config, _adapter_weights(model)
    if stacking.EARLIER in model.peft_config:
        lora, weights = stacking.join(model, weights)
    recorded = {"base_model_name_or_path": base.name, "revision": base.revision, "inference_mode": True}
    dataclasses.replace(lora, **recorded).save_pretrained(folder)
    weights = {key: tensor.contiguous() for key, tensor in weights.items()}
    save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    model.generation_config.save_pretrained(folder)


def restore_weights(scorer: Scorer, folder: Path) -> None:
    """Puts what `save_weights` wrote back into the live model."""
    model = scorer.lm
    if scorer.value_head:
        scorer.value_head.load(folder / value_head.FILE)
    try:
        if scorer.critic:
            saved = load_file(folder / CRITIC)
            for name, weight in _trained(scorer.critic).items():
                weight.copy_(saved[name])
        if isinstance(model, PeftModel):
            saved = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
            if stacking.EARLIER in model.peft_config:
                saved = stacking.new_part(saved, like=_adapter_weights(model))
            set_peft_model_state_dict(model, saved, model.active_adapter)
        else:
            # Only `from_pretrained` undoes the renaming and unfusing that saving does to some models.
            model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The weights in {folder} do not fit this run's model and settings: {error}"
        ) from None


def _adapter_weights(model: PeftModel) -> dict[str, torch.Tensor]:
    return get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)


def _trained(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: weight.detach() for name, weight in module.named_parameters() if weight.requires_grad}
