"""Prints the operations a second that this machine reaches in a large matrix product."""

import sys

import torch
from torch.utils.benchmark import Timer

device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1536)
matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if sys.argv[1:] else torch.float32)
timer = Timer("matrix @ matrix.T", globals={"matrix": matrix}, num_threads=torch.get_num_threads())
print(2 * size**3 / timer.blocked_autorange(min_run_time=3).median)
