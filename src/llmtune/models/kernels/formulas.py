"""Tells which modules are Llama's norm or MLP, or Gemma's norm, under another family's name."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


class _ShortMLP(LlamaMLP):
    """This is how Idefics and several vision towers write it."""

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


# transformers generates a family's file by copying these classes.
_ORIGINALS = {LlamaRMSNorm: LlamaRMSNorm, GemmaRMSNorm: GemmaRMSNorm, LlamaMLP: LlamaMLP, _ShortMLP: LlamaMLP}
# These classes of transformers have the same formula in other code, if they have these attributes.
_REWRITTEN: dict[str, tuple[type[nn.Module], dict[str, object]]] = {
    "Llama4TextRMSNorm": (LlamaRMSNorm, {}),
    "BailingHybridMLP": (LlamaMLP, {"limit": None}),
    "Step3p7MLP": (LlamaMLP, {"limit": None}),
    "FalconH1MLP": (LlamaMLP, {"gate_multiplier": 1, "down_multiplier": 1}),
}


def formula_of(module: nn.Module) -> type[nn.Module] | None:
    """Returns LlamaRMSNorm, GemmaRMSNorm or LlamaMLP, if the module computes what that class does."""
    kind: Any = type(module)
    if kind.__name__ in _REWRITTEN and kind.__module__.startswith("transformers."):
        formula, attributes = _REWRITTEN[kind.__name__]
        return formula if attributes.items() <= vars(module).items() else None
    return _original_of(kind)


def is_swiglu(module: Any) -> bool:
    return formula_of(module) is LlamaMLP and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


@cache
def _original_of(kind: type[nn.Module]) -> type[nn.Module] | None:
    return next((formula for source, formula in _ORIGINALS.items() if _code(kind) == _code(source)), None)


def _code(kind: type[nn.Module]) -> list[object]:
    methods = (getattr(kind, name, None) for name in ("forward", "_norm"))
    codes = filter(None, (getattr(method, "__code__", None) for method in methods))
    return [(code.co_code, code.co_names, code.co_consts) for code in codes]
