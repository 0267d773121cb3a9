"""Where a model is kept, and in what form."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils import is_bitsandbytes_available

from llmtune.errors import UsageError, first_line
from llmtune.models.precision import Precision, has_fast_bf16
from llmtune.models.sharding import unshard_ends

# peft imports bitsandbytes for any adapter, which then warns of a kernel that `_avoid_repacking` never needs.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit" not in record.msg)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    precision: Precision
    bits: int | None = None
    zero3: Mapping[str, Any] | None = None  # DeepSpeed's settings, if they shard the weights
    over_devices: bool = False  # its layers are spread over the GPUs, of which `device` is the first

    def changed(self, device: str | None, bits: int | None) -> "Placement":
        """A model that moves to the CPU leaves behind a type that is only fast on the GPU."""
        place, precision = torch.device(device or self.device), self.precision
        keeps_type = precision.compute == torch.bfloat16 and has_fast_bf16(on_cpu=True)
        if place.type == "cpu" and self.device.type != "cpu" and not keeps_type:
            precision = Precision(torch.float32, torch.float32)
        return Placement(place, precision, bits) if device else replace(self, bits=bits)

    def loading_options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        options: dict[str, Any] = {"dtype": self.precision.compute}
        if not self.zero3:
            options["device_map"] = "auto" if self.over_devices else {"": self.device}
        if self.bits:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=self.bits == 4,
                load_in_8bit=self.bits == 8,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=self.precision.compute,
            )
        return options

    def settle(self, model: PreTrainedModel) -> None:
        """Finishes what `from_pretrained` began."""
        _avoid_repacking(model)
        if self.zero3:
            unshard_ends(model)
            model.to(self.device)  # for its buffers
        places = set(getattr(model, "hf_device_map", {}).values())
        if "disk" in places or ("cpu" in places and self.device.type != "cpu"):
            raise UsageError(
                "The model does not fit on these devices together. Use --deepspeed zero3-offload."
            )
        if len(places) > 1 and (head := model.get_output_embeddings()) is not None:
            add_hook_to_module(head, AlignDevicesHook(self.device))  # where the targets are

    def __str__(self) -> str:
        where = "sharded" if self.zero3 else "over all devices" if self.over_devices else f"on {self.device}"
        return where + (f", in {self.bits} bits" if self.bits else "")


def check_placement(flag: str, device: str | None, bits: int | None) -> None:
    """`flag` is the start of the names of the two flags."""
    if bits and not is_bitsandbytes_available():
        raise UsageError(f"--{flag}_quantization_bit needs its package: pip install bitsandbytes")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--{flag}_device {device} is not a device here: {first_line(error)}") from None


def _avoid_repacking(model: nn.Module) -> None:
    """On some CPUs, 4-bit layers would repack themselves for a kernel that takes only some shapes."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
