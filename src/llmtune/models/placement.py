"""Says where a model is kept, and in which floating-point types it computes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import is_torch_bf16_gpu_available

from llmtune.config.options import Config
from llmtune.distributed.sharding import unshard_ends
from llmtune.errors import UsageError, first_line

_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype  # of matrix products and frozen weights
    master: torch.dtype  # of trained weights and optimizer state

    def autocast(self, device: torch.device) -> torch.autocast:
        mixed = self.compute != torch.float32
        return torch.autocast(device.type, self.compute if mixed else None, enabled=mixed)

    def __str__(self) -> str:
        master = f" with {_NAMES[self.master]} master weights" if self.master != self.compute else ""
        return _NAMES[self.compute] + master


def runs_on_cpu(config: Config) -> bool:
    return config.trainer.get("use_cpu", False) or not torch.accelerator.is_available()


def has_fast_bf16(on_cpu: bool) -> bool:
    if on_cpu:
        # Without these instructions torch emulates bf16, tens of times slower than fp32.
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_torch_bf16_gpu_available()


def choose_precision(config: Config) -> Precision:
    """bf16 where it is fast, else fp16 on a GPU, else fp32. `--bf16 false` asks for fp32."""
    bf16, fp16, on_cpu = config.trainer.get("bf16"), config.trainer.get("fp16"), runs_on_cpu(config)
    if bf16 and fp16:
        raise UsageError("--bf16 and --fp16 exclude each other. Give one.")
    if fp16 and on_cpu:
        raise UsageError("--fp16 needs a GPU. On a CPU use --bf16, or neither.")
    if config.pure_bf16:
        return Precision(torch.bfloat16, torch.bfloat16)
    compute = torch.float32
    if bf16 or (bf16 is None and not fp16 and has_fast_bf16(on_cpu)):
        compute = torch.bfloat16
    elif fp16 or (bf16 is None and fp16 is None and not on_cpu):
        compute = torch.float16
    # DeepSpeed keeps the master weights itself, outside the model.
    return Precision(compute, compute if config.trainer.get("deepspeed") else torch.float32)


def cast(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this leaves buffers alone: RoPE's frequencies must stay in fp32."""
    for parameter in parameters:
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


_STOCK_ATTENTION = {"fa2": "flash_attention_2", "sdpa": "sdpa", "disabled": "eager"}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    precision: Precision
    attention: str = "auto"  # as in --flash_attn
    zero3: Mapping[str, Any] | None = None  # DeepSpeed's settings, if they shard the weights
    over_devices: bool = False  # its layers are spread over the GPUs, of which `device` is the first
    liger: bool = True  # as in --use_liger_kernel

    def moved(self, device: str | None) -> "Placement":
        """A model that moves to the CPU leaves behind a type and a kernel that are only fast on the GPU."""
        if device is None:
            return self
        place, precision, attention = torch.device(device), self.precision, self.attention
        if place.type == "cpu" and self.device.type != "cpu":
            attention = "auto" if attention == "fa2" else attention
            if precision.compute != torch.bfloat16 or not has_fast_bf16(on_cpu=True):
                precision = Precision(torch.float32, torch.float32)
        return Placement(place, precision, attention, liger=self.liger)

    def attention_options(self) -> dict[str, Any]:
        """For padded batches, which use the model's own attention."""
        return {} if self.attention == "auto" else {"attn_implementation": _STOCK_ATTENTION[self.attention]}

    def loading_options(self, causal: bool) -> dict[str, Any]:
        """For `from_pretrained`."""
        options = self.attention_options() if causal else {}
        if not self.zero3:
            options["device_map"] = "auto" if self.over_devices else {"": self.device}
        return options

    def settle(self, model: PreTrainedModel) -> None:
        """Finishes what `from_pretrained` began."""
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
        return "sharded" if self.zero3 else "over all devices" if self.over_devices else f"on {self.device}"


def check_device(flag: str, device: str | None) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--{flag} {device} is not a device here: {first_line(error)}") from None
