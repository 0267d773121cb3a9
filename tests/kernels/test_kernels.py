"""Each kernel against a loop over queries, on a plan with shared prefixes."""

import itertools
import sys
import types

import pytest
import torch

from llmtune.data.batches import pack
from llmtune.data.examples import TokenSequence
from llmtune.models.kernels import attention
from llmtune.models.kernels.attention import FLASH_ATTN, PLAIN, SDPA, TORCH_FLASH, Variant

PREFIX = list(range(10))
IDS = [PREFIX + [20] * 9 + [21, 22], PREFIX + [20] * 9 + [23], [*PREFIX, 30, 31, 32], [40, 41, 42, 43]]
PLAN = pack([TokenSequence(ids, [False] * len(ids)) for ids in IDS]).plan
VARIANTS = {
    "plain": Variant(0.3),
    "window": Variant(0.3, window=4),
    "softcap": Variant(0.3, softcap=0.7),
    "sinks": Variant(0.3, window=4, sinks=torch.tensor([0.0, 1.0, -1.0, 2.0])),
}


def cases(*chosen):
    pairs = itertools.product(chosen, VARIANTS.items())
    return [
        pytest.param(kernel, variant, id=f"{kernel.name}-{name}")
        for kernel, (name, variant) in pairs
        if variant.features <= kernel.features
    ]


def by_query(query, key, value, query_bounds, key_bounds, scale, window, softcap=None, sinks=None):
    """The flash kernels' contract: the window is (left, right) of the key that is aligned bottom-right."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    outputs = []
    for segment, (first, end) in enumerate(itertools.pairwise(query_bounds.tolist())):
        first_key, end_key = key_bounds[segment : segment + 2].tolist()
        for index in range(first, end):
            own_key = end_key - (end - index)
            start = first_key if window[0] < 0 else max(own_key - window[0], first_key)
            seen = slice(start, end_key if window[1] < 0 else min(own_key + window[1] + 1, end_key))
            logits = torch.einsum("hd,khd->kh", query[index], key[seen]) * scale
            weights = (softcap * torch.tanh(logits / softcap) if softcap else logits).exp()
            weights = weights / (weights.sum(0) + (0 if sinks is None else sinks.exp()))
            outputs.append(torch.einsum("kh,khd->hd", weights, value[seen]))
    return torch.stack(outputs)


def assert_matches_the_loop(kernel, variant, device="cpu", dtype=torch.float32, tolerance=1e-5):
    torch.manual_seed(0)
    queries, keys = sum(PLAN.query_lengths), sum(PLAN.key_lengths)
    shapes = (queries, 4, 16), (keys, 2, 16), (keys, 2, 16)
    states = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in shapes]
    window = (variant.window - 1 if variant.window else -1, 0)
    bounds = PLAN.query_bounds, PLAN.key_bounds
    expected = by_query(*states, *bounds, variant.scale, window, variant.softcap, variant.sinks)
    moved = [state.to(device, dtype) for state in states]
    output = kernel.run(*moved, PLAN.to(torch.device(device)), variant).float().cpu()
    weights = torch.randn_like(expected)
    ours, loop = ([result, *torch.autograd.grad(result, states, weights)] for result in (output, expected))
    torch.testing.assert_close(ours, loop, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("kernel", "variant"), cases(SDPA, PLAIN))
def test_portable_kernels(kernel, variant):
    assert_matches_the_loop(kernel, variant)


@pytest.mark.parametrize("variant", ["plain", "window"])
def test_queries_in_blocks(variant, monkeypatch):
    monkeypatch.setattr(attention, "_CPU_QUERIES", 2)
    assert_matches_the_loop(SDPA, VARIANTS[variant])


@pytest.mark.parametrize(("kernel", "variant"), cases(FLASH_ATTN, TORCH_FLASH))
def test_flash_calls_keep_the_contract(kernel, variant, monkeypatch):
    """These kernels need a GPU, so the loop takes their place, under their documented arguments."""

    def flash_attn(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, softmax_scale, causal, window_size, softcap):
        assert (max_q, max_k, cu_q.dtype) == (cu_q.diff().max(), cu_k.diff().max(), torch.int32)
        window = window_size[0], 0 if causal else window_size[1]
        return by_query(q, k, v, cu_q, cu_k, softmax_scale, window, softcap)

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (max_q, max_k, enable_gqa) == (cu_q.diff().max(), cu_k.diff().max(), True)
        return by_query(q, k, v, cu_q, cu_k, scale, window_size)

    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=flash_attn))
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    assert_matches_the_loop(kernel, variant)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kernel", "variant"), cases(FLASH_ATTN, TORCH_FLASH, SDPA))
def test_on_a_gpu(kernel, variant, dtype):
    if kernel not in (SDPA, *attention.flash_kernels(torch.device("cuda"), dtype)):
        pytest.skip(f"{kernel.name} does not run here")
    assert_matches_the_loop(kernel, variant, "cuda", dtype, tolerance=5e-2)
