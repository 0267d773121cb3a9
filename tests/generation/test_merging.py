"""An adapter that is merged into copies of the weights, against peft's own layers."""

from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from forest import probed
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.kernels.few_tokens import in_blocks
from llmtune.models.kernels.merging import merging
from tiny import make_model

IDS = torch.tensor([[0, 5, 6, 7, 8]])


def adapted(family="llama", dtype=torch.float32, size=1.0, **changes):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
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
    with merging(model, torch.float32, steps=9, room=1e9), in_blocks(model):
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


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (3, 2), (0,), (65,)], ids=str)
def test_a_product_in_blocks_is_the_layers_own(shape):
    layer, inputs = torch.nn.Linear(10, 192), torch.randn(*shape, 10)
    expected = layer(inputs)
    with in_blocks(layer), Operators() as operators:
        torch.testing.assert_close(layer(inputs), expected)
    assert operators.seen["bmm"] == (shape not in [(0,), (65,)])
