"""Gives a model's modules faster forward methods for the length of a block. No class is changed."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import product
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb
from transformers.pytorch_utils import Conv1D

from llmtune.kernels import fused, liger

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Attributes = tuple[tuple[str, object], ...]

# The classes whose forward methods have faster versions, and the attributes that those versions read.
_FORMULAS: dict[type[nn.Module], set[str]] = {
    LlamaRMSNorm: {"weight", "variance_epsilon"},
    GemmaRMSNorm: {"weight", "eps"},
    LlamaMLP: {"gate_proj", "up_proj", "down_proj", "act_fn"},
}
_DTYPES = [*product((torch.float32, torch.bfloat16), repeat=2), (torch.float16, torch.float16)]
_WIDTH = 61  # a prime, so that a norm over groups of channels cannot pass
_OPAQUE = object()  # stands for an attribute that is not copied, and raises if it is used
# Kept by module as well as by attributes, because DeepSpeed's counters among those change at every step.
_verdicts: WeakKeyDictionary[nn.Module, type[nn.Module] | None] = WeakKeyDictionary()


@contextmanager
def fusing(model: nn.Module, operators: Collection[str] = (), by_hand: bool = True) -> Iterator[None]:
    """Runs the named operators as Liger's kernels. Fusing by hand needs the weights whole and in place."""
    modules, prepared = list(model.modules()), fused.Prepared()
    forwards = {
        module: forward
        for module in modules
        if (forward := _fused_forward(module, operators, by_hand, prepared))
    }
    with replacing(forwards), _rotating(_rope_sources(modules) if liger.ROPE in operators else []):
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
    return replacing({layer: compiler(type(layer).forward) for layer in layers})


@contextmanager
def replacing(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    modules = [module for module in forwards if "forward" not in vars(module)]  # accelerate's hooks stay
    for module in modules:
        module.forward = partial(forwards[module], module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


@contextmanager
def _rotating(sources: Collection[ModuleType]) -> Iterator[None]:
    """Replaces RoPE in these source files, since attention calls it as a function of its own file."""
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
    if by_hand and is_plain_lora(module):
        return partial(fused.lora_forward, prepared=prepared)
    if _formula_of(module) is None:
        return None
    if is_swiglu(module):
        if by_hand and is_plain_lora(module.down_proj):
            return partial(fused.gated_lora_forward, prepared=prepared, use_liger=liger.SWIGLU in operators)
        return liger.gated_mlp if liger.SWIGLU in operators else None
    if liger.NORM in operators:
        return _liger_norm(module)
    is_frozen_norm = _formula_of(module) is LlamaRMSNorm and not module.weight.requires_grad
    return fused.frozen_norm_forward if by_hand and is_frozen_norm else None


def _liger_norm(module: nn.Module) -> Callable[..., Any] | None:
    if _formula_of(module) is LlamaRMSNorm:
        return liger.llama_norm
    return liger.gemma_norm if _formula_of(module) is GemmaRMSNorm else None


def is_swiglu(module: Any) -> bool:
    return _formula_of(module) is LlamaMLP and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


def _formula_of(module: nn.Module) -> type[nn.Module] | None:
    """Returns the class in `_FORMULAS` that computes what this module does. A module is examined once."""
    if module not in _verdicts:
        own = vars(module) | dict(module.named_children()) | dict(module.named_parameters(recurse=False))
        attributes = tuple(
            (name, value if isinstance(value, int | float | str | None) else _OPAQUE)
            for name, value in own.items()
        )
        candidates: Iterable[Any] = (formula for formula, parts in _FORMULAS.items() if parts <= own.keys())
        kind: Any = type(module)
        _verdicts[module] = next(
            (each for each in candidates if _computes_like(kind, attributes, each)), None
        )
    return _verdicts[module]


@cache
def _computes_like(kind: type[nn.Module], attributes: Attributes, formula: type[nn.Module]) -> bool:
    takes_one_input = len(inspect.signature(kind.forward).parameters) == 2  # no optional gate or residual
    return takes_one_input and _agree(partial(_results, attributes), kind, formula)


def _results(attributes: Attributes, kind: type[nn.Module]) -> list[Tensor]:
    """Returns the outputs and input gradients of a small stand-in: real weights may be sharded or absent."""
    results = []
    for (input_dtype, weight_dtype), training in product(_DTYPES, (False, True)):
        noise = torch.randn(2, 12, _WIDTH, generator=torch.Generator().manual_seed(0))
        sizes = torch.logspace(-5, 6, 12)[:, None]  # small inputs show the epsilon, and large ones a clamp
        inputs = (noise * sizes).to(input_dtype).requires_grad_()
        parts = {"weight": noise[0, 0].to(weight_dtype), "act_fn": nn.functional.silu} | {
            name: partial(torch.roll, shifts=shift, dims=-1)
            for shift, name in enumerate(("gate_proj", "up_proj", "down_proj"), 1)
        }
        stand_in = object.__new__(kind)
        for name, value in attributes:
            vars(stand_in)[name] = parts.get(name, value) if value is _OPAQUE else value
        vars(stand_in)["training"] = training
        outputs = kind.forward(stand_in, inputs)
        results += [outputs, *torch.autograd.grad(outputs, inputs, noise.flip(0).to(outputs))]
    return results


def _agree(run: Callable[[Any], object], candidate: object, reference: object) -> bool:
    """Returns whether running the candidate and running the reference give exactly the same tensors."""

    def compare() -> None:
        with torch.random.fork_rng(devices=[]):  # the candidate may have dropout
            torch.testing.assert_close(run(candidate), run(reference), rtol=0, atol=0, equal_nan=True)

    # Autocast, no_grad, fake tensors and the default device are set per thread, so a new thread has none.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compare).exception() is None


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
    def rotated(rope: Callable[..., Any]) -> object:
        query, key, cos, sin = torch.randn(4, 1, 1, 3, 8, generator=torch.Generator().manual_seed(0))
        return rope(query, key, cos[0], sin[0])

    return _agree(rotated, function, apply_rotary_pos_emb)


def is_plain_lora(layer: Any) -> bool:
    if not isinstance(layer, LoraLayer) or layer.lora_variant or layer.merged or layer.disable_adapters:
        return False
    if "forward" in vars(layer):  # it is folded, or fused already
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
