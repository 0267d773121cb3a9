"""Gives a model's modules faster forward methods for the length of a block. No class is changed."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import MethodType, ModuleType
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb
from transformers.pytorch_utils import Conv1D

from llmtune.kernels import fused, liger

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextmanager
def fusing(model: nn.Module, operators: Collection[str] = (), by_hand: bool = True) -> Iterator[None]:
    """Liger computes the `operators`. The layers fused `by_hand` need their weights whole and in place."""
    modules, prepared = list(model.modules()), fused.Prepared()
    forwards = {
        module: forward
        for module in modules
        if (forward := _fused_forward(module, operators, by_hand, prepared))
    }
    with _replacing(forwards), _rotating(_rope_sources(modules) if liger.ROPE in operators else []):
        yield


def liger_operators(model: nn.Module) -> list[str]:
    """Returns those of Liger's operators that this model has a use for."""
    modules = list(model.modules())
    uses = {
        liger.NORM: any(map(_liger_norm, modules)),
        liger.ROPE: bool(_rope_sources(modules)),
        liger.SWIGLU: any(map(is_swiglu, modules)),
    }
    return [name for name, is_used in uses.items() if is_used]


def compiling(layers: Iterable[nn.Module], compiler: Compiler) -> AbstractContextManager[None]:
    """Compiles layer by layer, so that all share one program and the attention plan stays outside it."""
    return _replacing({layer: compiler(type(layer).forward) for layer in layers})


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


@contextmanager
def _rotating(sources: Collection[ModuleType]) -> Iterator[None]:
    """Attention calls RoPE as a function of its source file, so that is the only place to replace it."""
    stock = {source: source.apply_rotary_pos_emb for source in sources}
    for source, function in stock.items():
        vars(source)["apply_rotary_pos_emb"] = partial(liger.rope, function)
    try:
        yield
    finally:
        for source, function in stock.items():
            vars(source)["apply_rotary_pos_emb"] = function


def _fused_forward(
    module: Any, operators: Collection[str], by_hand: bool, prepared: fused.Prepared
) -> Callable[..., Any] | None:
    if by_hand and _is_plain_lora(module):
        return partial(fused.lora_forward, prepared=prepared)
    if is_swiglu(module):
        if by_hand and _is_plain_lora(module.down_proj):
            return partial(fused.gated_lora_forward, prepared=prepared, use_liger=liger.SWIGLU in operators)
        return liger.gated_mlp if liger.SWIGLU in operators else None
    if liger.NORM in operators:
        return _liger_norm(module)
    is_frozen_norm = _computes_like(module, LlamaRMSNorm) and not module.weight.requires_grad
    return fused.frozen_norm_forward if by_hand and is_frozen_norm else None


def _liger_norm(module: nn.Module) -> Callable[..., Any] | None:
    if _computes_like(module, LlamaRMSNorm):
        return liger.llama_norm
    is_gemmas = all(_computes_like(module, GemmaRMSNorm, name) for name in ("forward", "_norm"))
    return liger.gemma_norm if is_gemmas else None


def is_swiglu(module: Any) -> bool:
    return _computes_like(module, LlamaMLP) and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


def _computes_like(module: nn.Module, kind: type[nn.Module], method: str = "forward") -> bool:
    """Most of transformers' models have copies of Llama's modules, which the very same code gives away."""
    return _has_code_of(getattr(type(module), method, None), getattr(kind, method), method)


@cache
def _has_code_of(function: Any, model: Any, name: str) -> bool:
    own, other = getattr(function, "__code__", None), model.__code__
    is_known = own is not None and other.co_name == name  # a wrapper's code would say nothing
    return is_known and all(
        getattr(own, part) == getattr(other, part) for part in ("co_code", "co_names", "co_consts")
    )


def _rope_sources(modules: Collection[nn.Module]) -> list[ModuleType]:
    """Returns the source files of these modules whose RoPE is Llama's, and is not replaced already."""
    sources = (sys.modules.get(name) for name in {type(module).__module__ for module in modules})
    found = ((source, getattr(source, "apply_rotary_pos_emb", None)) for source in sources)
    return [
        source
        for source, function in found
        if source and function and not isinstance(function, partial) and _rotates_like_llama(function)
    ]


@cache
def _rotates_like_llama(function: Callable[..., Any]) -> bool:
    query, key, cos, sin = torch.randn(4, 1, 1, 3, 8, generator=torch.Generator().manual_seed(0))
    arguments = query, key, cos[0], sin[0]
    try:
        return all(map(torch.allclose, function(*arguments), apply_rotary_pos_emb(*arguments)))
    except (TypeError, RuntimeError):  # it takes other arguments, or tables of another size
        return False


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
