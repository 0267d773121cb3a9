"""Has the CPU take the paths of a GPU, so that most tests here run on either."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from llmtune.core import compat
from llmtune.models import probe
from llmtune.models.kernels import attention, liger, paged_attention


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


def varlen_attn_with_table(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, block_table, seqused_k, enable_gqa, **options
):
    """It has the limits of torch 2.13's."""
    assert key.shape == value.shape and key.shape[1] % 256 == 0 and key.is_contiguous() and enable_gqa
    assert block_table.dtype == seqused_k.dtype == cu_seq_k.dtype == torch.int32
    assert len(block_table) == len(seqused_k) == len(cu_seq_k) - 1 and block_table.is_contiguous()
    key, value = (
        torch.cat(
            [states[pages].flatten(0, 1)[:used] for pages, used in zip(block_table, seqused_k, strict=True)]
        )
        for states in (key, value)
    )
    bounds = torch.tensor([0, *seqused_k.cumsum(0)], dtype=torch.int32)
    options["window_size"] = options["window_size"][0], 0  # no key lies after a lone query
    return varlen_attn(query, key, value, cu_seq_q, bounds, max_q, max_k, **options)


def flash_attention_over_ranges(query, key, value, query_bounds, key_starts, key_counts, longest, scale):
    """Like the kernel, it gives a segment without keys zeros and an infinite sum."""
    assert query_bounds.dtype == key_starts.dtype == key_counts.dtype == torch.int32
    assert len(query_bounds) == len(key_starts) == len(key_counts) + 1 and key.shape == value.shape
    assert query_bounds.diff().max() <= longest[0] and key_counts.max() <= longest[1]
    output, log_sums = torch.zeros_like(query), torch.full((query.shape[1], len(query)), torch.inf)
    for segment in key_counts.nonzero()[:, 0]:
        rows = slice(*query_bounds[segment : segment + 2])
        keys = slice(key_starts[segment], key_starts[segment] + key_counts[segment])
        logits = torch.einsum("qhd,khd->hqk", query[rows], key[keys]) * scale
        output[rows] = torch.einsum("hqk,khd->qhd", logits.softmax(2), value[keys])
        log_sums[:, rows] = logits.logsumexp(2)
    return output, log_sums


@pytest.fixture
def flash_on_cpu(monkeypatch):
    """Returns the kernels that the probe will be offered, as a list that a test may change."""
    offered = [attention.TORCH_FLASH]
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(paged_attention, "varlen_attn", varlen_attn_with_table)
    monkeypatch.setattr(compat, "flash_attention_over_ranges", flash_attention_over_ranges)
    monkeypatch.setattr(
        probe, "kernel_choices", lambda *_: [(*offered, *attention.PORTABLE), attention.PORTABLE]
    )
    yield offered
    paged_attention.proven_flash_kernel.cache_clear()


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
