"""Gives a model's modules faster forward methods for the length of a block. No class is changed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from llmtune.models import fused
from llmtune.models.modules import decoder_layers

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def fusing(model: nn.Module) -> AbstractContextManager[None]:
    return _replacing({module: forward for module in model.modules() if (forward := _fused_forward(module))})


def compiling(model: nn.Module, compiler: Compiler) -> AbstractContextManager[None]:
    """Layer by layer: all share one compiled program, and the row's plan stays outside it."""
    return _replacing({layer: compiler(type(layer).forward) for layer in decoder_layers(model)})


@contextmanager
def _replacing(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    modules = [module for module in forwards if "forward" not in vars(module)]  # accelerate's hooks stay
    for module in modules:
        module.forward = MethodType(forwards[module], module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _fused_forward(module: Any) -> Callable[..., Any] | None:
    if _is_plain_lora(module):
        return fused.lora_forward
    if _computes_like(module, LlamaRMSNorm) and not module.weight.requires_grad:
        return fused.frozen_norm_forward
    return fused.gated_lora_forward if is_swiglu(module) and _is_plain_lora(module.down_proj) else None


def is_swiglu(module: Any) -> bool:
    return _computes_like(module, LlamaMLP) and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


def _computes_like(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Most of transformers' models have copies of Llama's modules, which the very same code gives away."""
    own, other = getattr(type(module).forward, "__code__", None), kind.forward.__code__
    is_known = own is not None and other.co_name == "forward"  # a wrapper's code would say nothing
    return is_known and all(
        getattr(own, part) == getattr(other, part) for part in ("co_code", "co_names", "co_consts")
    )


def _is_plain_lora(layer: Any) -> bool:
    if not isinstance(layer, LoraLayer) or layer.lora_variant or layer.merged or layer.disable_adapters:
        return False
    names = fused.active_adapters(layer)
    is_linear = isinstance(layer.base_layer, nn.Linear | Conv1D) and not hasattr(layer, "parameter_name")
    return (is_linear and bool(names)) and all(
        # FSDP wraps these, and gathers their weights only when they are called.
        type(layer.lora_A[name]) is type(layer.lora_B[name]) is nn.Linear
        and layer.lora_B[name].bias is None
        and not getattr(layer.lora_dropout[name], "p", 0)
        for name in names
    )
