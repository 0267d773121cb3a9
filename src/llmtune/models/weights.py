"""Writes a model's trained weights in PEFT's or transformers' format, and reads them back."""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from llmtune.core.file_names import CRITIC, PREFIX_ENCODER, VALUE_HEAD
from llmtune.errors import UsageError
from llmtune.models.extension import trained_extension
from llmtune.models.loading.lineage import HOLDS, Adapter
from llmtune.models.loading.locations import Location
from llmtune.models.loading.nesting import Nesting
from llmtune.models.methods import stacking
from llmtune.models.methods.lora import sparing_experts
from llmtune.models.methods.stacking import rewrites_base
from llmtune.models.modules import has_prefix
from llmtune.models.shards import save_tensors, save_whole
from llmtune.models.wrapper import ModelWrapper


def saved_parameters(model: ModelWrapper) -> list[torch.nn.Parameter]:
    """Lists the weights to save. An earlier adapter is frozen, but is saved as part of the new one."""
    all_weights = set() if isinstance(model.lm, PeftModel) else set(model.lm.parameters())
    named = model.named_parameters()
    return [
        weight for name, weight in named if weight.requires_grad or weight in all_weights or ".lora_" in name
    ]


def small_parameters(model: ModelWrapper) -> list[torch.nn.Parameter]:
    """Lists the weights that must be whole for `save_weights`, which fetches the others as it writes."""
    parts = filter(None, (model.value_head, model.lm if isinstance(model.lm, PeftModel) else None))
    inside = {weight for part in parts for weight in part.parameters()}
    return [weight for weight in saved_parameters(model) if weight in inside]


def save_weights(
    model: ModelWrapper,
    folder: Path,
    base: Location | None,
    earlier: Sequence[Adapter],
    nesting: Nesting | None,
    spare: Mapping[str, torch.Tensor],
) -> dict[str, str]:
    """Saves the trained weights, and returns the digests of any large files.

    An adapter records its `base`, and the `earlier` adapters that it holds. A whole model gets the
    base's `spare` weights.
    """
    if model.value_head:
        model.value_head.save(folder)
    if model.critic:
        save_tensors(_trained(model.critic), folder / CRITIC)
    lm = model.lm
    if not isinstance(lm, PeftModel):
        # Layers that are trained in fp32 must not load in the frozen ones' type.
        is_fp32 = any(weight.dtype == torch.float32 and weight.requires_grad for weight in lm.parameters())
        return save_whole(lm, folder, torch.float32 if is_fp32 else lm.dtype, spare)
    assert base is not None
    lora, weights = adapter_of(lm, nesting)
    if has_prefix(lm):
        save_tensors(_trained(lm), folder / PREFIX_ENCODER)
    if extension := trained_extension(lm):
        extension.save(folder)
    recorded = {"base_model_name_or_path": base.name, "revision": base.revision, "inference_mode": True}
    recorded |= {"task_type": "CAUSAL_LM", "auto_mapping": None}  # another tool's adapter may have none
    if rewrites_base(lora) and not any(rewrites_base(adapter.config) for adapter in earlier[-1:]):
        recorded["init_lora_weights"] = True  # the base that the run keeps has been rewritten already
    dataclasses.replace(lora, **recorded).save_pretrained(folder)
    holds = sorted({digest for adapter in earlier for digest in (adapter.digest, *adapter.holds)})
    save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt", HOLDS: json.dumps(holds)})
    lm.generation_config.save_pretrained(folder)
    return {}


def adapter_of(model: PeftModel, nesting: Nesting | None) -> tuple[PeftConfig, dict[str, torch.Tensor]]:
    """Returns the trained adapter, joined to any earlier ones, with untied copies of its weights."""
    lora, weights = sparing_experts(model), _adapter_weights(model)
    if stacking.is_stacked(model):
        lora, weights = stacking.join(model, weights)
    if nesting:
        lora, weights = nesting.published(lora, weights)
    return lora, {key: weight.to("cpu", copy=True).contiguous() for key, weight in weights.items()}


def restore_weights(model: ModelWrapper, folder: Path, nesting: Nesting | None) -> None:
    """Puts what `save_weights` wrote back into the live model."""
    lm = model.lm
    if model.value_head:
        model.value_head.load(folder / VALUE_HEAD)
    try:
        if model.critic:
            _restore_trained(model.critic, folder / CRITIC)
        if has_prefix(lm):
            _restore_trained(lm, folder / PREFIX_ENCODER)
        elif extension := trained_extension(lm):
            extension.load(folder)
        elif isinstance(lm, PeftModel):
            saved = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
            if nesting:
                saved = nesting.for_language_model(lm.active_peft_config, saved)[1]
            if stacking.is_stacked(lm):
                saved = stacking.new_part(lm, saved, like=_adapter_weights(lm))
            set_peft_model_state_dict(lm, saved, lm.active_adapter)
        else:
            # Only `from_pretrained` undoes the renaming and unfusing that saving does to some models.
            config, dtype = copy.deepcopy(lm.config), model.placement.precision.master
            saved = type(lm).from_pretrained(folder, config=config, dtype=dtype, use_kernels=False)
            lm.load_state_dict(saved.state_dict())
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The weights in {folder} do not fit this run's model and settings: {error}"
        ) from None


def _adapter_weights(model: PeftModel) -> dict[str, torch.Tensor]:
    return get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)


def _trained(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def _restore_trained(module: torch.nn.Module, file: Path) -> None:
    saved = load_file(file)
    for name, weight in _trained(module).items():
        weight.detach().copy_(saved[name])
