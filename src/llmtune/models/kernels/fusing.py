"""Gives a model's modules faster forward methods for the length of a block. No class is changed."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from llmtune.models.kernels import liger, lora, onednn
from llmtune.models.kernels.formulas import formula_of, is_swiglu
from llmtune.models.kernels.norm import frozen_norm_forward

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Forwards = dict[nn.Module, Callable[..., Any]]

_LIGER_NORMS: dict[object, Callable[..., Any]] = {
    LlamaRMSNorm: liger.llama_norm,
    GemmaRMSNorm: liger.gemma_norm,
}
_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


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
        for layers in same_input_groups(self._modules, lora.is_plain_lora) if self._by_hand else ():
            group = groups[layers[0]] = lora.LoraGroup(layers)
            forwards |= {layer: partial(lora.layer_forward, group, i) for i, layer in enumerate(layers)}
        for module in self._modules if self._by_hand else ():
            if type(module) is nn.Linear and onednn.suits(module.weight):
                forwards[module] = onednn.linear_forward
        for module in filter(formula_of, self._modules):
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
            return _LIGER_NORMS.get(formula_of(module))
        is_frozen_norm = formula_of(module) is LlamaRMSNorm and not module.weight.requires_grad
        return frozen_norm_forward if self._by_hand and is_frozen_norm else None


def _state_of(layer: Any) -> tuple[object, ...]:
    """Returns what merging may change in a LoRA layer between two passes, and what a user's callback may."""
    switches = "forward" in vars(layer), layer.disable_adapters, layer.merged
    return *switches, *layer.active_adapters, *layer.scaling.values()


def same_input_groups(parents: Iterable[nn.Module], suits: Callable[[Any], bool]) -> Iterator[list[Any]]:
    """Yields the children that suit. Those that read the same input come together."""
    for parent in parents:
        layers = {name: child for name, child in parent.named_children() if suits(child)}
        for names in _SAME_INPUT:
            if len({layers[name].in_features for name in names if name in layers}) == 1:
                yield [layers.pop(name) for name in names if name in layers]
        yield from ([layer] for layer in layers.values())


def liger_operators(model: nn.Module) -> list[str]:
    """Returns those of Liger's operators that this model has a use for."""
    modules = list(model.modules())
    uses = {
        liger.NORM: any(formula_of(module) in _LIGER_NORMS for module in modules),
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
    noise = torch.randn(4, 1, 1, 3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    inputs = noise[0], noise[1], noise[2, 0], noise[3, 0]
    with suppress(Exception):  # it may take other arguments
        torch.testing.assert_close(function(*inputs), apply_rotary_pos_emb(*inputs), rtol=0, atol=0)
        return True
    return False
