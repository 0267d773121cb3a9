"""Has the CPU take the paths of a GPU, so that most tests here run on either."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from llmtune.models import probe
from llmtune.models.kernels import attention, liger


def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    """It has the signature and the limits of torch 2.11's, and reads the lengths only from the tensors."""
    assert query.shape[2] == value.shape[2] <= 256 and query.shape[2] % 8 == 0 and window_size[1] == 0
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert cu_seq_q.diff().max() <= max_q and cu_seq_k.diff().max() <= max_k
    outputs = []
    for queries, seen in zip(
        *(itertools.pairwise(bounds.tolist()) for bounds in (cu_seq_q, cu_seq_k)), strict=True
    ):
        parts = query[slice(*queries)], key[slice(*seen)], value[slice(*seen)]
        places = torch.arange(len(parts[1]))
        distance = places[-len(parts[0]) :, None] - places
        mask = (distance >= 0) & (distance <= (window_size[0] if window_size[0] >= 0 else max_k))
        states = (part.transpose(0, 1) for part in parts)
        outputs.append(scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.fixture
def flash_on_cpu(monkeypatch):
    """Returns the kernels that the probe will be offered, as a list that a test may change."""
    offered = [attention.TORCH_FLASH]
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(
        probe, "kernel_choices", lambda *_: [(*offered, *attention.PORTABLE), attention.PORTABLE]
    )
    return offered


@pytest.fixture
def liger_on_cpu(monkeypatch):
    """The interpreter lacks a GPU library's `rsqrt`, and passes floats on as Python's own."""
    pytest.importorskip("liger_kernel")
    if torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU here")
    import triton.language as tl
    from triton.runtime import interpreter

    def converted(value, convert=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda value: tl.rsqrt(value))
    monkeypatch.setattr(liger, "runs_on", lambda device: True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
