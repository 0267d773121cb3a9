"""Computes LoRA, SwiGLU and RMSNorm with fewer passes over memory, and keeps less for the backward pass."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import silu

from llmtune.kernels import liger

# Factors that need no gradient are prepared once for all calls, such as those for each generated token.
Prepared = dict[tuple[nn.Module, torch.dtype], tuple[Tensor, Tensor]]


def lora_forward(layer: LoraLayer, inputs: Tensor, prepared: Prepared | None = None) -> Tensor:
    flat = inputs.flatten(0, -2).to(compute_type(inputs))  # peft would widen it to the adapter's type
    down, up = _factors(layer, flat.dtype, prepared)
    flat, low = _Down.apply(flat, down) if flat.requires_grad else (flat, flat @ down.T)
    return _add_update(layer, flat, low, up).unflatten(0, inputs.shape[:-1])


def gated_lora_forward(
    mlp: Any, inputs: Tensor, prepared: Prepared | None = None, use_liger: bool = False
) -> Tensor:
    """Computes SwiGLU and then a layer with LoRA. It keeps only two of the four wide tensors."""
    dtype = compute_type(inputs)  # a quantized layer returns the type of its input
    gate, value = (part(inputs).flatten(0, -2).to(dtype) for part in (mlp.gate_proj, mlp.up_proj))
    down, up = _factors(mlp.down_proj, dtype, prepared)
    product, low = _GatedDown.apply(gate, value, down, use_liger)
    return _add_update(mlp.down_proj, product, low, up).unflatten(0, inputs.shape[:-1])


def frozen_norm_forward(norm: Any, inputs: Tensor) -> Tensor:
    if not inputs.requires_grad:  # in a decoding step, autograd's wrapper takes longer than the norm
        return _normed(inputs, norm.weight, norm.variance_epsilon)[0]
    return _FrozenNorm.apply(inputs, norm.weight, norm.variance_epsilon)


def compute_type(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


def active_adapters(layer: LoraLayer) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _factors(layer: LoraLayer, dtype: torch.dtype, prepared: Prepared | None) -> tuple[Tensor, Tensor]:
    if prepared is None or torch.is_grad_enabled():
        return factors_of(layer, dtype)
    if (layer, dtype) not in prepared:
        prepared[layer, dtype] = factors_of(layer, dtype)
    return prepared[layer, dtype]


def factors_of(layer: LoraLayer, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns A [rank, in] and the scaled B [rank, out]. Several adapters are joined along the rank."""
    names = active_adapters(layer)
    downs = [layer.lora_A[name].weight for name in names]
    ups = [layer.lora_B[name].weight.T * layer.scaling[name] for name in names]
    down, up = (torch.cat(downs), torch.cat(ups)) if len(names) > 1 else (downs[0], ups[0])
    # With long rows rather than many, the two products of its backward pass take half the time.
    return down.to(dtype), (up.contiguous() if up.requires_grad else up).to(dtype)


def _add_update(layer: LoraLayer, inputs: Tensor, low: Tensor, up: Tensor) -> Tensor:
    output = layer.base_layer(inputs)
    # Other kinds of layer return a view, which cannot be changed in place.
    return output.addmm_(low, up) if type(layer.base_layer) is nn.Linear else output.addmm(low, up)


def _normed(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = inputs.float()
    scale = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return weight * (wide * scale).to(inputs.dtype), scale


class _Down(torch.autograd.Function):
    """Passes its input on to the base layer, so that the adapter's gradient can be added into the base's."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(inputs, down)
        return inputs, inputs @ down.T

    @staticmethod
    def backward(ctx: Any, from_base: Tensor, from_low: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, down = ctx.saved_tensors
        return from_base.addmm_(from_low, down), from_low.T @ inputs if ctx.needs_input_grad[1] else None


class _GatedDown(torch.autograd.Function):
    """Works like `_Down` on the input silu(gate) * value, which the backward pass recomputes."""

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, value: Tensor, down: Tensor, use_liger: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(gate, value, down)
        ctx.use_liger = use_liger
        product = liger.swiglu(gate, value) if use_liger else silu(gate).mul_(value)
        return product, product @ down.T

    @staticmethod
    def backward(ctx: Any, from_base: Tensor, from_low: Tensor) -> tuple[Tensor | None, ...]:
        gate, value, down = ctx.saved_tensors
        gradient, is_trained = from_base.addmm_(from_low, down), ctx.needs_input_grad[2]
        if ctx.use_liger:
            to_down = from_low.T @ liger.swiglu(gate, value) if is_trained else None
            return *liger.swiglu_gradients(gate, value, gradient), to_down, None
        activated = silu(gate)
        to_value = gradient * activated
        to_down = from_low.T @ activated.mul_(value) if is_trained else None
        return torch.ops.aten.silu_backward(gradient.mul_(value), gate), to_value, to_down, None


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scale = _normed(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, scale = ctx.saved_tensors
        grad, wide = (gradient * weight).float(), inputs.float()
        along = (grad * wide).mean(-1, keepdim=True) * scale.square()  # the part that rescaling undoes
        return grad.addcmul_(wide, along, value=-1).mul_(scale).to(inputs.dtype), None, None
