"""Copies of the weights that are merged or prepacked, and oneDNN's products, against peft's own layers."""

import math
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from forest import probed
from llmtune.distributed.precision import has_fast_bf16
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.kernels import few_tokens, onednn
from llmtune.models.kernels.few_tokens import prepacking
from llmtune.models.kernels.fusing import Fusion
from llmtune.models.kernels.merging import merging
from tiny import make_model

IDS = torch.tensor([[0, 5, 6, 7, 8]])


def adapted(family="llama", dtype=torch.float32, size=1.0, targets="all-linear", **changes):
    config = LoraConfig(target_modules=targets, init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    model = get_peft_model(make_model(family, **changes).to(dtype), config).eval()
    for name, weight in model.named_parameters():
        weight.data *= size if "lora_B" in name else 1
    return model


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


def operators_a_token(model, batch):
    made, counts = Generator(probed(model)[0], (), Decoding(2, 1.0)), []
    for tokens in (2, 2, 3):  # the first call also probes
        made.decoding = Decoding(tokens, 1.0)
        with Operators() as operators:
            made.generate([[first, 5] for first in range(batch)], range(batch), 512)
        counts.append(operators.seen)
    return counts[2] - counts[1]


def test_a_token_takes_the_bases_operators_and_two_reads_of_the_cache_a_layer_in_any_batch():
    base = operators_a_token(make_model().requires_grad_(False), 2)
    assert operators_a_token(adapted(), 2) == operators_a_token(adapted(), 32) == base
    assert base["_embedding_bag_forward_only"] == 2 * 2


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@torch.no_grad()
def test_merged_copies_give_pefts_logits_and_leave_the_weights_alone(family):
    model = adapted(family, hidden_size=64)
    for name, weight in model.named_parameters():
        weight += name.endswith("bias")
    expected, before = (
        model(IDS).logits,
        {name: weight.clone() for name, weight in model.state_dict().items()},
    )
    with merging(model, torch.float32, steps=9, room=1e9):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with model.disable_adapter():
        assert not torch.allclose(model(IDS).logits, expected, atol=0.01)


@pytest.mark.parametrize(
    ("dtype", "size", "limits", "merges"),
    [
        (torch.float32, 1e-3, {}, True),
        (torch.bfloat16, 1.0, {}, True),
        (torch.bfloat16, 1e-3, {}, False),
        (torch.float32, 1.0, {"room": 1e4}, False),
        (torch.float32, 1.0, {"steps": 1}, False),
    ],
    ids=["fp32", "a large update", "an update that rounding eats", "no room", "too few steps"],
)
@torch.no_grad()
def test_an_adapter_is_merged_only_where_that_is_sound_and_pays(dtype, size, limits, merges):
    model, calls = adapted(dtype=dtype, size=size, hidden_size=256, intermediate_size=512), []
    model.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].register_forward_hook(
        lambda *_: calls.append(1)
    )
    with merging(model, dtype, **{"steps": 99, "room": 1e9} | limits):
        model(IDS)
    assert bool(calls) != merges


@pytest.fixture
def onednn_at_any_size(monkeypatch):
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs an x86 processor")
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(onednn, "_BEATS_MKL", True)


@pytest.mark.parametrize(
    ("family", "targets", "merges", "products"),
    [
        ("llama", "all-linear", True, 4),
        ("llama", "all-linear", False, 8),
        ("qwen2", ["q_proj", "v_proj"], True, 5),
        ("phi3", ["o_proj"], False, 5),
    ],
)
@torch.no_grad()
def test_prepacked_copies_give_pefts_logits_in_few_products(
    family, targets, merges, products, onednn_at_any_size, monkeypatch
):
    if not merges:
        monkeypatch.setattr(few_tokens, "_MERGED_TYPES", ())
    model = adapted(family, targets=targets)
    for name, weight in model.named_parameters():
        weight += name.endswith("bias") * torch.randn_like(weight)
    expected = model(IDS).logits
    for limits, count in [({}, 2 * products + 1), ({"steps": 2}, 0), ({"room": 1e4}, 0)]:
        with prepacking(model, torch.float32, **{"steps": 99, "room": 1e9} | limits), Operators() as used:
            torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)
        assert used.seen["_linear_pointwise"] == count


@torch.no_grad()
def test_prepacking_keeps_an_update_that_merging_would_round_away(onednn_at_any_size):
    if not has_fast_bf16(on_cpu=True):
        pytest.skip("needs bf16")
    model = adapted(dtype=torch.bfloat16, size=1e-3)
    layer, inputs = model.get_decoder().layers[0].mlp.up_proj, torch.ones(1, 32)
    layer.weight.copy_(torch.tensor([1, -1]).repeat(16))  # it gives 0, and the update is all that is left
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(inputs).float()
        with prepacking(model, torch.bfloat16, steps=99, room=1e9), Operators() as used:
            found = layer(inputs).float()
    assert (found - expected).norm() < 0.02 * expected.norm() and used.seen["_linear_pointwise"] == 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "deepseek_v3", "lfm2"])
def test_a_generator_samples_the_same_from_prepacked_copies(family, onednn_at_any_size, monkeypatch):
    made = Generator(probed(adapted(family))[0], (), Decoding(32, 1.0))
    with Operators() as used:
        found = made.generate([[0, 5, 6], [0, 7]], [1, 2], 64)
    with Operators() as used_alone:
        assert made.generate([[0, 7]], [2], 64) == found[1:] and not used_alone.seen["_reorder_linear_weight"]
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", math.inf)
    assert found == made.generate([[0, 5, 6], [0, 7]], [1, 2], 64) and used.seen["_reorder_linear_weight"]


def test_onednn_gives_loras_gradient_and_leaves_other_gradients_to_torch(onednn_at_any_size):
    model, results = adapted("qwen2", targets=["q_proj", "down_proj"]), []
    for paths in (nullcontext(), Fusion(model).applied()):
        with paths, Operators() as used:
            loss = model(IDS, labels=IDS).loss
            results.append(
                [loss, *torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])]
            )
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert used.seen["_linear_pointwise"] == 4 + 3  # the first layer's input needs no gradient
