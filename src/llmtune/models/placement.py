"""Says where a model is kept, and with which types and kernels it computes there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers import PreTrainedModel

from llmtune.core.config.model_options import HardwareConfig
from llmtune.distributed import fsdp_weights
from llmtune.distributed.fsdp_weights import FsdpLayout
from llmtune.distributed.precision import Precision, has_fast_bf16
from llmtune.distributed.sharding import layers_of, unshard_outside_layers
from llmtune.errors import UsageError, first_line
from llmtune.models.kernels.attention import kernel_choices
from llmtune.models.kernels.fusing import Compiler

_STOCK_ATTENTION = {"fa2": "flash_attention_2", "sdpa": "sdpa", "disabled": "eager"}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    precision: Precision
    attention: str = "auto"  # as in --flash_attn
    zero3: Mapping[str, Any] | None = None  # DeepSpeed's settings, if they shard the weights
    fsdp: FsdpLayout | None = None
    over_devices: bool = False  # its layers are spread over the GPUs, of which `device` is the first
    liger: bool = True  # as in --use_liger_kernel
    packing: bool = True
    compiler: Compiler | None = None  # for training passes, instead of fusing by hand

    @classmethod
    def of(cls, hardware: HardwareConfig, device: torch.device, precision: Precision) -> "Placement":
        kernel_choices(hardware.flash_attn, device, precision.compute)  # refuses a kernel that is absent
        return cls(
            device,
            precision,
            hardware.flash_attn,
            over_devices=bool(hardware.device_map),
            liger=hardware.use_liger_kernel is not False,
            packing=hardware.packing,
        )

    @property
    def is_sharded(self) -> bool:
        return bool(self.zero3 or self.fsdp)

    @property
    def allows_fusing(self) -> bool:
        """Fused layers read other modules' weights, which ZeRO-3 and `--device_map` fetch only on a call."""
        return not (self.zero3 or self.over_devices)

    def moved(self, device: str | None) -> "Placement":
        """Returns the placement on another device. A CPU drops any type or kernel that only suits a GPU."""
        if device is None:
            return self
        new_device, precision, attention = torch.device(device), self.precision, self.attention
        if new_device.type == "cpu" and self.device.type != "cpu":
            attention = "auto" if attention == "fa2" else attention
            if precision.compute != torch.bfloat16 or not has_fast_bf16(on_cpu=True):
                precision = Precision(torch.float32, torch.float32)
        unsharded = replace(self, zero3=None, fsdp=None, over_devices=False)
        return replace(unsharded, device=new_device, precision=precision, attention=attention)

    def attention_options(self) -> dict[str, Any]:
        """Returns the option that picks the model's own attention, which padded batches use."""
        return {} if self.attention == "auto" else {"attn_implementation": _STOCK_ATTENTION[self.attention]}

    def loading_options(self, causal: bool) -> dict[str, Any]:
        """Returns the arguments of `from_pretrained`."""
        options = self.attention_options() if causal else {}
        if not self.zero3:
            options["device_map"] = "auto" if self.over_devices else {"": self.device}
        return options

    def move(self, model: nn.Module) -> None:
        """Brings a model that was built elsewhere to the device. Under FSDP, only a share of its layers."""
        if not self.fsdp:
            model.to(self.device)
            return
        for layer in layers_of(model):
            for weight in (weight for weight in layer.parameters() if weight.ndim > 1):
                fsdp_weights.shard(weight, self.fsdp)
        with fsdp_weights.gathering_on_use():
            model.to(self.device)

    def settle(self, model: PreTrainedModel) -> None:
        """Finishes what `from_pretrained` began."""
        if self.is_sharded:
            unshard_outside_layers(model)
        if self.zero3:
            model.to(self.device)  # for its buffers
        devices = set(getattr(model, "hf_device_map", {}).values())
        if "disk" in devices or ("cpu" in devices and self.device.type != "cpu"):
            raise UsageError(
                "The model does not fit on these devices together. Use --deepspeed zero3-offload."
            )
        if len(devices) > 1 and (head := model.get_output_embeddings()) is not None:
            add_hook_to_module(head, AlignDevicesHook(self.device))  # where the targets are

    def __str__(self) -> str:
        return (
            "sharded" if self.is_sharded else "over all devices" if self.over_devices else f"on {self.device}"
        )


def check_device(flag: str, device: str | None) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--{flag} {device} is not a device here: {first_line(error)}") from None
