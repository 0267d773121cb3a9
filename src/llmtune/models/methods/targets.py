"""Finds the layers that an adapter goes on, and names them for peft."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError
from llmtune.models.experts import fused_experts
from llmtune.models.methods.expert_targets import expert_tensors
from llmtune.models.modules import select, text_modules

# The layers that experts had before they were fused. peft takes these names to mean the fused tensors too.
EXPERT_LAYERS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
_LATENT_KEYS = ("kv_a_proj_with_mqa", "kv_b_proj")
# DeepSeek's attention has these in place of the three projections.
_LATENT_ATTENTION = {"q_proj": ("q_a_proj", "q_b_proj"), "k_proj": _LATENT_KEYS, "v_proj": _LATENT_KEYS}


def means_all(names: Sequence[str]) -> bool:
    return list(names) in (["all"], ["all-linear"])


def named_layers(model: PreTrainedModel, flag: str, names: Sequence[str]) -> dict[str, nn.Module]:
    """Finds the modules that the names stand for. A name may stand for fused experts alone."""
    modules, plain = text_modules(model), []
    experts = {key.rpartition(".")[0] for key in expert_tensors(model)}

    def is_module(name: str) -> bool:
        return any(f".{path}".endswith(f".{name}") for path in modules.keys() - experts)

    for name in names:
        if is_module(name):
            plain.append(name)
        elif flag != "lora_target" or not expert_tensors(model, [name]):
            plain += list(filter(is_module, _LATENT_ATTENTION.get(name, ()))) or [name]
    return select(model, flag, plain)


def are_adapted(model: PreTrainedModel, flag: str, names: Sequence[str]) -> bool:
    """Tells whether the names stand for just the layers that have an adapter. Experts may be frozen."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
    tensors = {
        f"{name.replace('.base_layer', '')}.{layer.parameter_name}"
        for name, layer in layers.items()
        if isinstance(layer, ParamWrapper)
    }
    adapted = {name for name, layer in layers.items() if not isinstance(layer, ParamWrapper)}
    if not means_all(names):
        named_tensors = expert_tensors(model, names).keys()
        has_experts = not (tensors and named_tensors) or named_tensors <= tensors
        return has_experts and adapted == named_layers(model, flag, names).keys()
    return all(
        name.startswith(tuple(f"{parent}." for parent in adapted))
        for name in linear_layers(model)
        if "lm_head" not in name
    )


def briefly(
    model: PreTrainedModel, modules: Mapping[str, nn.Module], spare_experts: bool = False
) -> list[str]:
    """Returns the shortest suffixes that name the modules. `layers_to_transform` ignores whole names."""
    names = [name for name, _ in model.named_modules()]
    if spare_experts:
        owners = {name.rpartition(".")[0] for name in fused_experts(model)}
        names += [f"{owner}.{layer}" for owner in owners for layer in EXPERT_LAYERS]
    for depth in range(1, 1 + max((name.count(".") for name in modules), default=0)):
        suffixes = {"." + ".".join(name.split(".")[-depth:]) for name in modules}
        if {name for name in names if f".{name}".endswith(tuple(suffixes))} == modules.keys():
            return sorted(suffix[1:] for suffix in suffixes)
    return list(modules)


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Finds the linear layers that text passes through, by running the model.

    That leaves out layers whose weight is read without calling them, where an adapter would do nothing.
    Layers and experts are numbered, so one that is called stands for its kind.
    """
    head = model.get_output_embeddings()
    kinds = {
        module: (name, re.sub(r"\d+", "N", name))
        for name, module in text_modules(model).items()
        if is_linear(module) and module is not head and not _is_mamba_output(model, name)
    }
    if model.device.type == "meta":  # it stands in for the model in a trace, and cannot run
        return {name: module for module, (name, _) in kinds.items() if not name.endswith("router")}
    called = set()

    def note_call(layer: nn.Module, _: object, output: object) -> None:
        # A router may subclass Linear and return more, and a grouped layer has narrower outputs.
        if isinstance(output, Tensor) and getattr(layer, "out_features", None) in (None, output.shape[-1]):
            called.add(kinds[layer][1])

    with torch.no_grad(), runnable(model), ExitStack() as hooks:
        for module in kinds:
            hooks.enter_context(module.register_forward_hook(note_call))
        model(input_ids=torch.arange(4, device=model.device)[None], use_cache=False)
    return {name: module for module, (name, kind) in kinds.items() if kind in called}


def tower_layers(tower: Mapping[str, nn.Module], names: Sequence[str]) -> dict[str, nn.Module]:
    """Finds the linear layers of a vision tower that the names stand for."""
    ends = ("",) if means_all(names) else tuple(f".{name}" for name in names)
    found = {
        path: layer
        for name, part in tower.items()
        for path, layer in part.named_modules(prefix=name)
        # torch's own attention reads its layer's weight without calling it.
        if is_linear(layer) and path.endswith(ends) and "NonDynamically" not in type(layer).__name__
    }
    if tower and not found:
        raise UsageError(
            "--freeze_vision_tower false has no effect: --lora_target names no layer of the tower."
        )
    return found


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D) or hasattr(module, "qweight")  # GPTQ's and AWQ's


def _is_mamba_output(model: PreTrainedModel, name: str) -> bool:
    """Mamba's fused CUDA kernel reads this weight directly, so peft refuses it on any device."""
    parent, _, leaf = name.rpartition(".")
    return leaf == "out_proj" and type(model.get_submodule(parent)).__name__.endswith("Mixer")
