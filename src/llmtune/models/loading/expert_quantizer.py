"""Extends transformers' 4-bit quantizer, which takes only linear layers, to fused experts.

As a quantizer of its own it packs each tensor as it is read, and transformers reserves memory and spreads
layers over GPUs by the packed size. bitsandbytes' `replace_parameter_4bit` gives the same numbers, but works
on a model that is loaded already, and leaves every layer's dequantized experts to the backward pass.
"""

from functools import partial
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Params4bit
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig, Mxfp4Config, PreTrainedModel
from transformers.integrations.bitsandbytes import Bnb4bitQuantize
from transformers.quantizers import AutoHfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from llmtune.models.experts import fused_experts
from llmtune.models.kernels.experts import experts_forward, is_supported

_METHOD = "llmtune_experts"


class ExpertsConfig(BitsAndBytesConfig):
    """Selects `ExpertsQuantizer`. With `from_mxfp4`, the files hold the experts in that format."""

    def __init__(self, quantize_experts: bool, from_mxfp4: bool, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.quant_method, self.quantize_experts, self.from_mxfp4 = _METHOD, quantize_experts, from_mxfp4


@register_quantizer(_METHOD)
class ExpertsQuantizer(Bnb4BitHfQuantizer):
    quantization_config: ExpertsConfig

    def __init__(self, quantization_config: ExpertsConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES  # to all who look from now on
        self.expert_shapes: dict[str, torch.Size] = {}

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        if self.quantization_config.quantize_experts:
            self.expert_shapes = {name: weight.shape for name, weight in fused_experts(model).items()}
        for experts in self._modules(model):
            experts.compute_dtype = self.quantization_config.bnb_4bit_compute_dtype
            experts.forward = partial(experts_forward if is_supported(experts) else _forward, experts)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.expert_shapes or super().param_needs_quantization(model, param_name)

    def get_quantize_ops(self) -> Bnb4bitQuantize:
        return _Quantize(self)

    def get_weight_conversions(self) -> list[Any]:
        if not self.quantization_config.from_mxfp4:
            return super().get_weight_conversions()
        return AutoHfQuantizer.from_config(Mxfp4Config(dequantize=True)).get_weight_conversions()

    def is_serializable(self) -> bool:
        return not self.expert_shapes  # transformers could not load them again

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        for experts in self._modules(model):
            del experts.forward, experts.compute_dtype
            for name, weight in _dequantized(experts).items():
                setattr(experts, name, nn.Parameter(weight.to(dtype)))
        return super()._dequantize(model, dtype)

    def _modules(self, model: PreTrainedModel) -> set[Any]:
        return {model.get_submodule(name.rpartition(".")[0]) for name in self.expert_shapes}


class _Quantize(Bnb4bitQuantize):
    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        config = self.hf_quantizer.quantization_config
        settings = {
            "quant_type": config.bnb_4bit_quant_type,
            "compress_statistics": config.bnb_4bit_use_double_quant,
        }
        packed: dict[str, Tensor] = {}
        for name, value in input_dict.items():
            if name not in self.hf_quantizer.expert_shapes:
                packed |= super().convert({name: value}, **kwargs)
                continue
            weight = value[0] if isinstance(value, list) else value
            data, state = quantize_4bit(weight.detach().contiguous(), **settings)
            packed[name] = Params4bit(data, quant_state=state, bnb_quantized=True, **settings)
        return packed


def _forward(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Runs experts with code of their own, such as JetMoE's, and again in the backward pass."""

    def run(*args: Any, **kwargs: Any) -> Tensor:
        weights = {name: weight.to(experts.compute_dtype) for name, weight in _dequantized(experts).items()}
        vars(experts).update(weights)  # an attribute hides the parameter of its name
        try:
            return type(experts).forward(experts, *args, **kwargs)
        finally:
            for name in weights:
                del vars(experts)[name]

    if not torch.is_grad_enabled():
        return run(*args, **kwargs)
    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def _dequantized(experts: nn.Module) -> dict[str, Tensor]:
    return {
        name: dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in experts.named_parameters(recurse=False)
        if isinstance(weight, Params4bit)
    }
