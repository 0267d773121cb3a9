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

from llmtune.models.kernels import liger, lora
from llmtune.models.kernels.norm import frozen_norm_forward

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Forwards = dict[nn.Module, Callable[..., Any]]
Attributes = tuple[tuple[str, object], ...]

# The classes whose forward methods have faster versions, and the attributes that those versions read.
_FORMULAS: dict[type[nn.Module], set[str]] = {
    LlamaRMSNorm: {"weight", "variance_epsilon"},
    GemmaRMSNorm: {"weight", "eps"},
    LlamaMLP: {"gate_proj", "up_proj", "down_proj", "act_fn"},
}
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_DTYPES = [*product((torch.float32, torch.bfloat16), repeat=2), (torch.float16, torch.float16)]
_WIDTH = 61  # a prime, so that a norm over groups of channels cannot pass
_OPAQUE = object()  # stands for an attribute that is not copied, and raises if it is used
# Kept by module as well as by attributes, because DeepSpeed's counters among those change at every step.
_verdicts: WeakKeyDictionary[nn.Module, type[nn.Module] | None] = WeakKeyDictionary()


class Fusion:
    """Finds a model's faster forward methods once, since a large model has thousands of modules to look at.

    The named operators run as Liger's kernels. Fusing by hand needs the weights whole and in place.
    """

    def __init__(self, model: nn.Module, operators: Collection[str] = (), by_hand: bool = True) -> None:
        self._modules, self._operators, self._by_hand = list(model.modules()), operators, by_hand
        self._lora_layers: list[Any] = [module for module in self._modules if isinstance(module, LoraLayer)]
        self._rope_sources = _rope_sources(self._modules) if liger.ROPE in operators else []
        self._plans: dict[object, tuple[Forwards, list[lora.LoraGroup]]] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The adapters' weights must not change inside the block."""
        state = tuple(map(_state_of, self._lora_layers))
        if state not in self._plans:
            self._plans[state] = self._plan()
        forwards, groups = self._plans[state]
        try:
            with replacing(forwards), _rotating(self._rope_sources):
                yield
        finally:
            for group in groups:
                group.clear()

    def _plan(self) -> tuple[Forwards, list[lora.LoraGroup]]:
        forwards: Forwards = {}
        groups = {}
        for layers in _lora_groups(self._modules) if self._by_hand else ():
            group = groups[layers[0]] = lora.LoraGroup(layers)
            forwards |= {layer: partial(lora.layer_forward, group, i) for i, layer in enumerate(layers)}
        for module in filter(_formula_of, self._modules):
            if forward := self._forward_of(module, groups):
                forwards[module] = forward
        return forwards, list(groups.values())

    def _forward_of(self, module: Any, groups: dict[nn.Module, lora.LoraGroup]) -> Callable[..., Any] | None:
        if is_swiglu(module):
            use_liger = liger.SWIGLU in self._operators
            if module.down_proj in groups:
                return partial(lora.gated_forward, groups[module.down_proj], use_liger)
            return liger.gated_mlp if use_liger else None
        if liger.NORM in self._operators:
            return _liger_norm(module)
        is_frozen_norm = _formula_of(module) is LlamaRMSNorm and not module.weight.requires_grad
        return frozen_norm_forward if self._by_hand and is_frozen_norm else None


def _state_of(layer: Any) -> tuple[object, ...]:
    """Returns what merging may change in a LoRA layer between two passes, and what a user's callback may."""
    switches = "forward" in vars(layer), layer.disable_adapters, layer.merged
    return *switches, *layer.active_adapters, *layer.scaling.values()


def _lora_groups(modules: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """Yields the plain LoRA layers. Those that read the same input come together."""
    for parent in modules:
        layers = {name: child for name, child in parent.named_children() if lora.is_plain_lora(child)}
        for names in _SAME_INPUT:
            if len({layers[name].in_features for name in names if name in layers}) == 1:
                yield [layers.pop(name) for name in names if name in layers]
        yield from ([layer] for layer in layers.values())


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
def replacing(forwards: Forwards) -> Iterator[None]:
    modules = [module for module in forwards if "forward" not in vars(module)]  # accelerate's hooks stay
    for module in modules:
        vars(module)["forward"] = partial(forwards[module], module)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


@contextmanager
def _rotating(sources: Collection[ModuleType]) -> Iterator[None]:
    """Replaces RoPE in these source files, since attention calls it as a function of its own file."""
    earlier = {source: source.apply_rotary_pos_emb for source in sources}
    for source in sources:
        vars(source)["apply_rotary_pos_emb"] = partial(liger.rope, _stock_rope(source))
    try:
        yield
    finally:
        for source, function in earlier.items():
            vars(source)["apply_rotary_pos_emb"] = function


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
    """Returns the source files of these modules whose RoPE is Llama's."""
    sources = filter(
        None, (sys.modules.get(name) for name in {type(module).__module__ for module in modules})
    )
    return [source for source in sources if (rope := _stock_rope(source)) and _rotates_like_llama(rope)]


def _stock_rope(source: ModuleType) -> Any:
    function = getattr(source, "apply_rotary_pos_emb", None)
    return function.args[0] if isinstance(function, partial) else function  # a critic runs inside the policy


@cache
def _rotates_like_llama(function: Callable[..., Any]) -> bool:
    def rotated(rope: Callable[..., Any]) -> object:
        query, key, cos, sin = torch.randn(4, 1, 1, 3, 8, generator=torch.Generator().manual_seed(0))
        return rope(query, key, cos[0], sin[0])

    return _agree(rotated, function, apply_rotary_pos_emb)
