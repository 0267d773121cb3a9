"""Puts a new LoRA adapter on a model, and tells its weights from the base's."""

import re
import warnings
from collections.abc import Sequence

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmtune.config.options import LoraOptions
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.models.sharding import gathered, is_sharded, runnable


def add_lora(model: PreTrainedModel, options: LoraOptions, token_ids: Sequence[int]) -> PeftModel:
    """The embedding and output rows of `token_ids` are trained too, which a low-rank update cannot do."""
    targets = (
        _linear_layers(model) if options.lora_target in (["all"], ["all-linear"]) else options.lora_target
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in _matching(model, targets)),
        trainable_token_indices=_token_rows(model, token_ids),
    )
    try:
        return get_peft_model(model, lora)
    except (ValueError, TypeError) as error:
        raise UsageError(f"peft cannot adapt this --lora_target: {first_line(error)}") from None


def merged(model: PeftModel) -> PreTrainedModel:
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and any(map(is_sharded, layer.parameters())):
            with gathered(layer.parameters(), to_change=True):
                layer.merge()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return model.merge_and_unload()


def base_weights(model: PreTrainedModel | PeftModel) -> dict[str, Tensor]:
    """The weights under any adapter, by the names that they have without one."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    return {
        re.sub(r"\.(token_adapter|base_layer|original_module)", "", key): tensor
        for key, tensor in base.state_dict().items()
        if not re.search(r"\.(lora_|trainable_tokens_|modules_to_save)", key)
    }


def _matching(model: PreTrainedModel, targets: Sequence[str]) -> list[nn.Module]:
    """peft is content if any one target matches; a misspelt one would go untrained."""
    modules = dict(model.named_modules())
    found = []
    for target in targets:
        matches = [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]
        if not matches:
            linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
            known = sorted({name.rpartition(".")[2] for name in linear})
            raise UsageError(
                f"--lora_target {target} names no module of this model.{did_you_mean(target, known)} "
                f"Its linear layers are: {', '.join(known)}."
            )
        found += matches
    return found


def _linear_layers(model: PreTrainedModel) -> list[str]:
    """The linear layers that text passes through, found by passing some.

    That leaves out vision towers, and layers whose weight is read without calling them, where an adapter
    would do nothing. Layers and experts are numbered, so one that is called stands for its kind.
    """
    head = model.get_output_embeddings()
    kinds = {
        module: (name, re.sub(r"\d+", "N", name))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not _is_mamba_output(model, name)
    }
    called = set()

    def note_call(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):  # a router may subclass Linear, and return more
            called.add(kinds[layer][1])

    hooks = [module.register_forward_hook(note_call) for module in kinds]
    try:
        with torch.no_grad(), runnable(model):
            model(input_ids=torch.arange(4, device=model.device)[None], use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return [name for name, kind in kinds.values() if kind in called]


def _is_mamba_output(model: PreTrainedModel, name: str) -> bool:
    """Mamba's fused CUDA kernel reads this weight directly, so peft refuses it on any device."""
    parent, _, leaf = name.rpartition(".")
    return leaf == "out_proj" and type(model.get_submodule(parent)).__name__.endswith("Mixer")


def _token_rows(model: PreTrainedModel, token_ids: Sequence[int]) -> list[int] | dict[str, list[int]] | None:
    if not token_ids:
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embedding.weight is head.weight:
        return list(token_ids)  # peft ties the head's rows to the embedding's
    return {name: list(token_ids) for name, module in model.named_modules() if module in (embedding, head)}
