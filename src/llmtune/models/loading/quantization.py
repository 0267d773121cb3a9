"""Quantizes frozen weights to 4 or 8 bits with bitsandbytes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_bitsandbytes_available

from llmtune.core import compat
from llmtune.errors import UsageError
from llmtune.models.experts import expert_sizes
from llmtune.models.kernels.lora import is_bitsandbytes

# peft imports bitsandbytes for any adapter, which then warns of a kernel that `avoid_repacking` never needs.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit" not in record.msg)
logging.getLogger("transformers.integrations.bitsandbytes").addFilter(
    lambda record: "casted" not in record.msg
)

_MOST_NUMBERS = 2**31 - 1  # bitsandbytes' kernels count those of a tensor in 32 bits
_BLOCK, _SCALES_BLOCK = 64, 256  # the weights that share a scale, and the scales that do if quantized too


@dataclass(frozen=True)
class Quantization:
    FLAGS: ClassVar = ("quantization_bit", "quantization_type", "double_quantization")

    bits: int
    kind: str = "nf4"
    double: bool = True
    experts: bool | None = None  # whether fused experts are quantized too; None if the model has none
    from_mxfp4: bool = False  # stock transformers cannot quantize such a model

    def __post_init__(self) -> None:
        if not is_bitsandbytes_available():
            raise UsageError("Quantization needs its package: pip install bitsandbytes")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Quantization | None":
        """Builds the quantization from flags, or from the settings that a run saved."""
        if not (bits := settings.get("quantization_bit")):
            return None
        if bits == 8:
            return cls(bits)
        return cls(bits, settings.get("quantization_type", "nf4"), settings.get("double_quantization", True))

    def fitted(self, config: PreTrainedConfig, experts: bool) -> "Quantization":
        """Adapts the quantization to a model, whose fused `experts` can be quantized only in 4 bits."""
        sizes, experts = expert_sizes(config), experts and self.bits == 4
        if experts and max(sizes, default=0) > _MOST_NUMBERS:
            raise UsageError(
                f"This model's experts are fused into tensors of {max(sizes):,} numbers, and bitsandbytes "
                f"quantizes at most {_MOST_NUMBERS:,}. Add --quantize_experts false."
            )
        return replace(self, experts=experts if sizes else None, from_mxfp4=stored_format(config) == "mxfp4")

    @property
    def bytes_per_weight(self) -> float:
        """Returns a weight's size. In 4 bits that includes the scales; 8 bits have only one for each row."""
        scale = 1 + 4 / _SCALES_BLOCK if self.double else 4
        return 1 if self.bits == 8 else 0.5 + scale / _BLOCK

    def settings(self) -> dict[str, Any]:
        details = {"quantization_type": self.kind, "double_quantization": self.double}
        return {"quantization_bit": self.bits, **(details if self.bits == 4 else {})}

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments of `BitsAndBytesConfig`."""
        if self.bits == 8:
            return {"load_in_8bit": True}
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": self.kind,
            "bnb_4bit_use_double_quant": self.double,
        }

    def config(self, compute: torch.dtype, from_mxfp4: bool = False) -> BitsAndBytesConfig:
        if not (self.experts or from_mxfp4):
            return BitsAndBytesConfig(**self.keywords(), bnb_4bit_compute_dtype=compute)
        from llmtune.models.loading.expert_quantizer import ExpertsConfig

        return ExpertsConfig(
            bool(self.experts), from_mxfp4, **self.keywords(), bnb_4bit_compute_dtype=compute
        )

    def __str__(self) -> str:
        bits = "8 bits" if self.bits == 8 else f"4 bits ({self.kind}{', double' if self.double else ''})"
        if self.experts is None:
            return bits
        return f"{bits}, {'including' if self.experts else 'except for'} the fused experts"


def stored_format(config: PreTrainedConfig) -> str | None:
    """Returns the `quant_method` of a checkpoint that is stored quantized."""
    return (config.to_dict().get("quantization_config") or {}).get("quant_method")


def avoid_repacking(model: nn.Module) -> None:
    """On some CPUs, 4-bit layers would repack themselves for a kernel that takes only some shapes."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def upcast_norms(model: nn.Module) -> None:
    for module in model.modules():
        if "Norm" in type(module).__name__:
            module.float()


def dequantize(model: PreTrainedModel) -> None:
    """Replaces quantized layers by plain ones, with exactly the weights that they computed with."""
    modules = model.named_modules()
    transposed = [name for name, module in modules if getattr(module, "source_cls", None) is Conv1D]
    try:
        if model.quantization_method != "bitsandbytes" or any(map(is_bitsandbytes, model.modules())):
            model.dequantize()
        else:  # its layers are left out, and transformers fails if it finds none
            model.hf_quantizer.remove_quantization_config(model)
    except NotImplementedError:
        raise UsageError(
            "Only weights that bitsandbytes quantized can be merged into. Give the unquantized model as "
            "--model_name_or_path, and the run as --adapter_name_or_path."
        ) from None
    compat.forget_stored_format(model)
    for name in transposed:  # transformers leaves these as linear layers, which would be saved wrong
        linear = model.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        model.set_submodule(name, layer)
