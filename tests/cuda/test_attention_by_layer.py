"""Each layer takes the best attention kernel that is right for it."""

from dataclasses import replace

import pytest
import torch

from forest import assert_like_stock, notices
from llmtune.models.kernels.attention import (
    FLASH_ATTN,
    FLEX,
    PLAIN,
    SDPA,
    TORCH_FLASH,
    LayerKind,
    best_kernel,
)
from tiny import make_model

CPU = torch.device("cpu")
GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 384,
    "hidden_size_per_layer_input": 8,
    "initializer_range": 0.05,
}


@pytest.fixture
def flash(device, request):
    if device.type == "cpu":
        request.getfixturevalue("flash_on_cpu")
    return device


def head_sizes(model):
    return {
        name: {(kind.dim, kind.value_dim) for kind in kinds}
        for name, kinds in model.paths.kernels_used.items()
    }


def absent(*_, **__):
    raise ImportError("undefined symbol: _ZN3c104cuda")


def wrong_backward(query, *others, **keywords):
    return TORCH_FLASH.run(query + (query - query.detach()), *others, **keywords)


@pytest.mark.parametrize(
    ("run", "reason"), [(absent, "undefined symbol"), (wrong_backward, "results differ")]
)
def test_a_broken_flash_attn_leaves_torchs_kernel(run, reason, flash_on_cpu, caplog):
    flash_on_cpu.insert(0, replace(FLASH_ATTN, run=run))
    assert list(assert_like_stock(make_model(), CPU).paths.kernels_used) == [TORCH_FLASH.name]
    assert "Not using flash-attn for layers with heads of size 8" in caplog.text and reason in caplog.text


def test_a_kernel_that_fails_on_one_kind_of_layer_keeps_the_others(flash_on_cpu, caplog):
    def without_window(query, key, value, plan, variant):
        return TORCH_FLASH.run(query, key, value, plan, replace(variant, window=None))

    flash_on_cpu[0] = replace(TORCH_FLASH, run=without_window)
    model = make_model("qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
    used = assert_like_stock(model, CPU).paths.kernels_used
    features = {name: [set(kind.features) for kind in kinds] for name, kinds in used.items()}
    assert features == {TORCH_FLASH.name: [set()], SDPA.name: [{"window"}]}
    assert "for layers with heads of size 8, window" in caplog.text


def test_deepseeks_smaller_values_take_the_flash_kernel(flash, caplog):
    model = make_model("deepseek_v3", first_k_dense_replace=2, qk_nope_head_dim=12)
    assert head_sizes(assert_like_stock(model, flash)) == {TORCH_FLASH.name: {(20, 8)}} and not caplog.text


def test_only_gemma_4s_large_heads_leave_the_flash_kernel(flash, caplog):
    model = make_model("gemma4_text", **GEMMA_4)
    for layer in model.model.layers:  # Gemma 4 leaves the scale to this norm. With ones, bf16 is half wrong.
        layer.self_attn.q_norm.weight.data.fill_(layer.self_attn.head_dim**-0.5)
    sizes = head_sizes(assert_like_stock(model, flash))
    assert sizes == {TORCH_FLASH.name: {(8, 8)}, SDPA.name: {(512, 512)}} and not caplog.text


@pytest.mark.parametrize(
    ("features", "kernel"),
    [
        ({"softcap"}, FLASH_ATTN),
        ({"dropout", "window"}, FLASH_ATTN),
        ({"softcap", "dropout"}, PLAIN),
        ({"sinks", "window"}, FLEX),
    ],
)
def test_flash_attn_gets_no_soft_cap_with_dropout(features, kernel):
    kind = LayerKind(4, 2, 64, 64, frozenset(features))
    assert best_kernel([FLASH_ATTN, TORCH_FLASH, FLEX, SDPA, PLAIN], kind) is kernel


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_leave_plain_attention(family, caplog):
    experts = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}  # rounding then picks no other ones
    model = assert_like_stock(make_model(family, **experts), torch.device("cuda"))
    assert PLAIN.name not in model.paths.kernels_used and model.paths.kernels and not notices(caplog)
