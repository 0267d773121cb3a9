"""Describes the machine, and measures its rate in a large matrix product."""

import platform
import sys
from importlib import metadata

import torch
from torch.utils.benchmark import Timer

from gpu.job import DEVICE, HAS_GPU, Job

job = Job()
if not HAS_GPU and job.size.divisor == 1:
    sys.exit("There is no CUDA GPU here. --size tiny rehearses the report on a CPU.")
side, dtype = (8192, torch.bfloat16) if HAS_GPU else (512, torch.float32)
matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
timer = Timer("matrix @ matrix.T", globals={"matrix": matrix}, num_threads=torch.get_num_threads())
libraries = ("torch", "transformers", "peft", "trl", "liger-kernel", "bitsandbytes")
job.write(
    {
        "device": torch.cuda.get_device_name() if HAS_GPU else platform.machine(),
        "versions": {name: metadata.version(name) for name in libraries},
        "product_rate": 2 * side**3 / timer.blocked_autorange(min_run_time=2).median,
    }
)
