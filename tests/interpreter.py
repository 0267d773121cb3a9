"""Without a GPU, Triton's interpreter runs Liger's real kernels. It must be chosen before Triton loads."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
