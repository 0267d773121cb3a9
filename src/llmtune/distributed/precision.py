"""Chooses the floating-point types that a model computes and is trained in."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from transformers.utils import is_torch_bf16_gpu_available

from llmtune.core.config.model_options import HardwareConfig
from llmtune.distributed.fsdp_weights import is_4_bit, shard_of
from llmtune.errors import UsageError

_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype  # of matrix products and frozen weights
    master: torch.dtype  # of trained weights and optimizer state

    def autocast(self, device: torch.device, caches: bool = True) -> torch.autocast:
        mixed = self.compute != torch.float32
        return torch.autocast(
            device.type, self.compute if mixed else None, enabled=mixed, cache_enabled=caches
        )

    def __str__(self) -> str:
        master = f" with {_NAMES[self.master]} master weights" if self.master != self.compute else ""
        return _NAMES[self.compute] + master


def runs_on_cpu(hardware: HardwareConfig) -> bool:
    return hardware.use_cpu or not torch.accelerator.is_available()


def has_fast_bf16(on_cpu: bool) -> bool:
    if on_cpu:
        # Without these instructions torch emulates bf16, tens of times slower than fp32.
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_torch_bf16_gpu_available()


def choose_precision(hardware: HardwareConfig) -> Precision:
    """Chooses bf16 where it is fast, else fp16 on a GPU, else fp32. `--bf16 false` asks for fp32."""
    bf16, fp16, on_cpu = hardware.bf16, hardware.fp16, runs_on_cpu(hardware)
    if bf16 and fp16:
        raise UsageError("--bf16 and --fp16 exclude each other. Give one.")
    if fp16 and on_cpu:
        raise UsageError("--fp16 needs a GPU. On a CPU use --bf16, or neither.")
    if hardware.pure_bf16:
        return Precision(torch.bfloat16, torch.bfloat16)
    compute = torch.float32
    if bf16 or (bf16 is None and not fp16 and has_fast_bf16(on_cpu)):
        compute = torch.bfloat16
    elif fp16 or (bf16 is None and fp16 is None and not on_cpu):
        compute = torch.float16
    # DeepSpeed keeps the master weights itself, outside the model.
    return Precision(compute, compute if hardware.has_deepspeed else torch.float32)


def cast(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Casts weights in place. `Module.to` would also round buffers, such as RoPE's frequencies."""
    for parameter in parameters:
        if not parameter.is_floating_point() or is_4_bit(parameter):
            continue
        if shard := shard_of(parameter):
            shard.cast(parameter, dtype)
        else:
            parameter.data = parameter.data.to(dtype)
