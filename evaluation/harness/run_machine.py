"""Describes the machine, and measures its rate in a large matrix product."""

import platform
from importlib import metadata

import torch
from torch.utils.benchmark import Timer
from transformers.utils import is_flash_attn_2_available

from harness.device import DEVICE, HAS_GPU
from harness.job import receive_job, write_result

LIBRARIES = ("torch", "transformers", "peft", "trl", "liger-kernel", "bitsandbytes")

job = receive_job()
side = 8192 if HAS_GPU else 1536
dtype = torch.bfloat16 if job.flags.get("bf16", HAS_GPU) else torch.float32
matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
# In fp32 on AMD's processors, oneDNN is faster than the library that torch chooses.
layouts = [matrix] if HAS_GPU or dtype != torch.float32 else [matrix, matrix.to_mkldnn()]
timers = [
    Timer("torch.nn.functional.linear(x, x)", globals={"x": layout}, num_threads=torch.get_num_threads())
    for layout in layouts
]
seconds = min(timer.blocked_autorange(min_run_time=3).median for timer in timers)
write_result(
    {
        "device": torch.cuda.get_device_name() if HAS_GPU else platform.machine(),
        "has_gpu": HAS_GPU,
        "has_flash_attn": HAS_GPU and is_flash_attn_2_available(),
        "versions": {name: metadata.version(name) for name in LIBRARIES},
        "product_rate": 2 * side**3 / seconds,
    }
)
