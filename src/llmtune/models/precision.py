"""Which floating-point types a run computes in and keeps its weights in."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from transformers.utils import is_torch_bf16_gpu_available

from llmtune.config.options import Config
from llmtune.errors import UsageError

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
