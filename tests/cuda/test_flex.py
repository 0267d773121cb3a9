"""FlexAttention against plain attention, on rows of several blocks."""

import random

import pytest
import torch

from llmtune.data.batches import pack
from llmtune.data.examples import TokenSequence
from llmtune.models.kernels import flex
from llmtune.models.kernels.attention import FLEX, PLAIN, Variant


def plan_of(lengths, shared=150):
    """The first two sequences share a prefix."""
    noise = random.Random(0)
    ids = [
        [0] * shared * (index < 2) + noise.choices(range(1, 99), k=length)
        for index, length in enumerate(lengths)
    ]
    return pack([TokenSequence.unlabelled(row) for row in ids]).plan


def states_for(plan, heads, dim, device):
    torch.manual_seed(0)
    queries, keys = sum(plan.query_lengths), sum(plan.key_lengths)
    return [torch.randn(shape, device=device) for shape in ((queries, heads, dim), *[(keys, 2, dim)] * 2)]


def variant_for(name, device, heads=4):
    sinks = torch.linspace(-1, 3, heads, device=device, requires_grad=device == "cuda")
    return Variant(0.3, softcap=0.7) if name == "softcap" else Variant(0.3, window=70, sinks=sinks)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["softcap", "sinks"])
def test_the_masks_and_scores_give_plain_attentions_output(name, monkeypatch):
    """A CPU has no compiled kernel for this, so it runs the same functions on the whole matrix."""
    monkeypatch.setattr(flex, "_compiled", lambda: flex._flex)
    plan, variant = plan_of([30, 200, 5, 140]), variant_for(name, "cpu")
    states = states_for(plan, 4, 8, "cpu")
    torch.testing.assert_close(FLEX.run(*states, plan, variant), PLAIN.run(*states, plan, variant))


@pytest.mark.parametrize("window", [None, 70])
def test_just_the_blocks_that_hold_a_visible_key_are_visited(window):
    plan = plan_of([30, 200, 5, 400])
    mask = flex.block_mask(plan, sum(plan.query_lengths), sum(plan.key_lengths), window)
    queries, keys = map(torch.arange, mask.seq_lengths)
    blocks = (
        mask.mask_mod(None, None, queries[:, None], keys).view(-1, 128, len(keys) // 128, 128).any(3).any(1)
    )
    assert mask.to_dense()[0, 0].bool().equal(blocks) and blocks.float().mean() < 0.5


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["softcap", "sinks"])
def test_on_a_gpu_the_gradients_agree_and_memory_is_linear(name):
    variant = variant_for(name, "cuda", heads=8)
    for lengths in ([30, 200, 5, 140], [3, 9], [100, 4000]):
        plan, results, peaks = plan_of(lengths).to(torch.device("cuda")), [], []
        for kernel, dtype in ((FLEX, torch.bfloat16), (PLAIN, torch.float32)):
            states = [
                state.bfloat16().to(dtype).requires_grad_() for state in states_for(plan, 8, 64, "cuda")
            ]
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            output = kernel.run(*states, plan, variant)
            inputs = states if variant.sinks is None else [*states, variant.sinks]
            results.append([output, *torch.autograd.grad(output.float().square().sum(), inputs)])
            peaks.append(torch.cuda.max_memory_allocated() - before)
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < 0.02 * expected.norm()
    assert peaks[0] < peaks[1] / 10
