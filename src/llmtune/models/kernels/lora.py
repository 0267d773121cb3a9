"""Computes LoRA layers with few operators, because a GPU would otherwise wait for the host to launch them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from llmtune.models.kernels import liger, onednn


class Factors(NamedTuple):
    """A layer's update is its rows of `down`, times its `up`. Several adapters are joined along the rank."""

    down: Tensor  # [ranks, in], the scaled A of all the layers
    ups: list[Tensor]  # each layer's B, as [rank, out]: with long rows, a CPU's products take half the time

    @property
    def ranks(self) -> list[int]:
        return [len(up) for up in self.ups]


class SameInput:
    """Holds layers that read the same input, such as q_proj, k_proj and v_proj, and computes them at once."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forgets all that was computed from the weights. Call this before they change."""
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def output(self, index: int, inputs: Tensor) -> Tensor:
        """Returns one layer's output. The others' are kept until the model calls them on the same input."""
        if index not in self._unclaimed or inputs is not self._inputs:
            self._unclaimed = dict(enumerate(self._outputs(inputs)))
        output = self._unclaimed.pop(index)
        self._inputs = inputs if self._unclaimed else None
        return output

    def _outputs(self, inputs: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError


class LoraGroup(SameInput):
    def __init__(self, layers: Sequence[LoraLayer]) -> None:
        super().__init__()
        self._bases = [layer.base_layer for layer in layers]
        adapters = [(layer, name) for layer in layers for name in active_adapters(layer)]
        self._downs = [layer.lora_A[name] for layer, name in adapters]
        self._scales = [layer.scaling[name] for layer, name in adapters]
        self._ups = [[layer.lora_B[name] for name in active_adapters(layer)] for layer in layers]
        self._row_scales = self._make_row_scales()

    def clear(self) -> None:
        super().clear()
        self._factors: Factors | None = None

    def _outputs(self, inputs: Tensor) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            return _Lora.apply(self, inputs, *self.weights())
        return self.forward(inputs.to(compute_type(inputs)))[0]

    def weights(self) -> list[Tensor]:
        return [down.weight for down in self._downs] + [up.weight for ups in self._ups for up in ups]

    @torch.no_grad()
    def factors(self, dtype: torch.dtype) -> Factors:
        """Prepares the factors once for all micro-batches of a step, or all generated tokens."""
        if self._factors is None or self._factors.down.dtype != dtype:
            down = joined([down.weight for down in self._downs])
            self._row_scales = self._row_scales.to(down.device)  # FSDP may keep the weights on the host
            down = torch.mul(down, self._row_scales, out=torch.empty_like(down, dtype=dtype))
            ups = [joined([up.weight.T for up in ups]) for ups in self._ups]
            self._factors = Factors(down, [up.new_empty(up.shape, dtype=dtype).copy_(up) for up in ups])
        return self._factors

    def forward(self, inputs: Tensor) -> tuple[list[Tensor], Tensor, Factors]:
        """Returns each layer's output, the low-rank states [tokens, ranks], and the factors. No autograd."""
        factors = self.factors(inputs.dtype)
        low = inputs.flatten(0, -2) @ factors.down.T
        outputs = [base(inputs).detach() for base in self._bases]  # a view could not be changed in place
        for output, part, up in zip(outputs, low.split(factors.ranks, 1), factors.ups, strict=True):
            output.view(-1, up.shape[1]).addmm_(part, up)
        return outputs, low, factors

    def backward(
        self, inputs: Tensor, low: Tensor, factors: Factors, gradients: Sequence[Tensor], to_inputs: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the gradient of the inputs, if it is wanted, and those of `weights()`."""
        gradients = [gradient.flatten(0, -2) for gradient in gradients]
        low_gradient = joined([grad @ up.T for grad, up in zip(gradients, factors.ups, strict=True)], 1)
        down_gradient = (low_gradient.T @ inputs.flatten(0, -2)) * self._row_scales
        weight_gradients = list(down_gradient.split([down.out_features for down in self._downs]))
        for part, gradient, ups in zip(low.split(factors.ranks, 1), gradients, self._ups, strict=True):
            weight_gradients += (part.T @ gradient).T.split([up.in_features for up in ups], 1)
        if not to_inputs:
            return None, weight_gradients
        input_gradient = low_gradient @ factors.down
        for gradient, base in zip(gradients, self._bases, strict=True):
            onednn.add_product(input_gradient, gradient, _dense_weight(base).to(gradient.dtype))
        return input_gradient.view(inputs.shape), weight_gradients

    def _make_row_scales(self) -> Tensor:
        """Returns [ranks, 1] in fp32, so that one product scales all the adapters and changes their type."""
        pairs, device = zip(self._downs, self._scales, strict=True), self._downs[0].weight.device
        return joined(
            [torch.full((down.out_features, 1), float(scale), device=device) for down, scale in pairs]
        )


def joined(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def layer_forward(group: LoraGroup, index: int, _: LoraLayer, inputs: Tensor) -> Tensor:
    return group.output(index, inputs)


def gated_forward(down_proj: LoraGroup, use_liger: bool, mlp: Any, inputs: Tensor) -> Tensor:
    """Computes SwiGLU and then a layer with LoRA. It keeps only two of the four wide tensors."""
    dtype = compute_type(inputs)  # a quantized layer returns the type of its input
    gate, value = mlp.gate_proj(inputs).to(dtype), mlp.up_proj(inputs).to(dtype)
    if not torch.is_grad_enabled():
        return down_proj.output(0, _swiglu(gate, value, use_liger))
    return _GatedLora.apply(down_proj, use_liger, gate, value, *down_proj.weights())


def compute_type(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


def active_adapters(layer: LoraLayer) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def is_plain_lora(layer: Any) -> bool:
    """Tells whether a module only adds the product of two trained matrices to a frozen linear layer."""
    if not isinstance(layer, LoraLayer) or layer.lora_variant or layer.merged or layer.disable_adapters:
        return False
    if "forward" in vars(layer) or hasattr(
        layer, "parameter_name"
    ):  # it runs on merged copies, or adapts experts
        return False
    base, names = layer.base_layer, active_adapters(layer)
    is_dense = type(base) in (nn.Linear, Conv1D) and not type(base.weight).__module__.startswith("torchao")
    if not (names and (is_dense or is_bitsandbytes(base))):
        return False
    return not any(weight.requires_grad for weight in base.parameters()) and all(
        # FSDP wraps these, and gathers their weights only when they are called.
        type(layer.lora_A[name]) is type(layer.lora_B[name]) is nn.Linear
        and layer.lora_B[name].bias is None
        and not getattr(layer.lora_dropout[name], "p", 0)
        for name in names
    )


def _swiglu(gate: Tensor, value: Tensor, use_liger: bool) -> Tensor:
    return liger.swiglu(gate, value) if use_liger else silu(gate).mul_(value)


def is_bitsandbytes(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("bitsandbytes")


def _dense_weight(layer: Any) -> Tensor:
    """Returns W [out, in]."""
    if is_bitsandbytes(layer):
        return dequantize_bnb_weight(layer.weight, vars(layer).get("state"))
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: LoraGroup, inputs: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        inputs = inputs.to(compute_type(inputs))  # peft would widen them to the adapter's type
        outputs, low, ctx.factors = group.forward(inputs)
        ctx.group = group
        ctx.save_for_backward(inputs, low)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        to_inputs, to_weights = ctx.group.backward(
            *ctx.saved_tensors, ctx.factors, gradients, ctx.needs_input_grad[1]
        )
        return None, to_inputs, *to_weights


class _GatedLora(torch.autograd.Function):
    """Works like `_Lora` on the input silu(gate) * value, which the backward pass recomputes."""

    @staticmethod
    def forward(
        ctx: Any, group: LoraGroup, use_liger: bool, gate: Tensor, value: Tensor, *_: Tensor
    ) -> Tensor:
        (output,), low, ctx.factors = group.forward(_swiglu(gate, value, use_liger))
        ctx.group, ctx.use_liger = group, use_liger
        ctx.save_for_backward(gate, value, low)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, value, low = ctx.saved_tensors
        if ctx.use_liger:
            product = liger.swiglu(gate, value)
            to_product, to_weights = ctx.group.backward(product, low, ctx.factors, [gradient], True)
            return None, None, *liger.swiglu_gradients(gate, value, to_product), *to_weights
        activated = silu(gate)
        to_product, to_weights = ctx.group.backward(activated * value, low, ctx.factors, [gradient], True)
        to_value = activated.mul_(to_product)
        to_gate = torch.ops.aten.silu_backward(to_product.mul_(value), gate, grad_input=to_product)
        return None, None, to_gate, to_value, *to_weights
