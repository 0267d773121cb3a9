import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from llmtune import Callback
from llmtune.kernels.fusing import fusing
from reference import PROMPT, curve, load_plain, logits, saved_weights
from tiny import CHATS, make_model


def adapted(family="llama", **options):
    settings = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **options)
    model = get_peft_model(make_model(family), settings)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model.train(family != "gpt2")


def outcome(model, autocast=False):
    """The logits, the gradients, and the bytes of activations that were kept for them."""
    kept, weights = {}, {each.untyped_storage().data_ptr() for each in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    torch.manual_seed(0)
    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast("cpu", enabled=autocast),
    ):
        output = model(input_ids=PROMPT.repeat(4, 1)).logits.float()
    gradients = torch.autograd.grad(
        output.square().mean(), [each for each in model.parameters() if each.requires_grad]
    )
    return output, gradients, sum(storage.nbytes() for place, storage in kept.items() if place not in weights)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "qwen3", "gemma2", "glm", "gpt2")),
        *(
            ("llama", {name: value})
            for name, value in {"use_dora": True, "lora_dropout": 0.5, "lora_bias": True}.items()
        ),
    ],
    ids=str,
)
def test_outputs_and_gradients_are_pefts_own(family, options):
    model = adapted(family, **options)
    with fusing(model):
        found = outcome(model)
    torch.testing.assert_close(found[:2], outcome(model)[:2], atol=1e-5, rtol=1e-4)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_frozen_adapter_beside_the_trained_one_counts_too():
    model = adapted()
    model.add_adapter(
        "earlier", LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )
    model.base_model.set_adapter(["default", "earlier"])
    model.set_requires_grad("earlier", False)
    with fusing(model):
        found = outcome(model)
    torch.testing.assert_close(found[:2], outcome(model)[:2], atol=1e-5, rtol=1e-4)


def test_less_is_kept_and_bf16_is_no_further_from_fp32():
    model = adapted()
    half = copy.deepcopy(model)
    for weight in (each for each in half.parameters() if not each.requires_grad):
        weight.data = weight.data.bfloat16()
    exact, stock = outcome(model), outcome(half, autocast=True)
    with fusing(model), fusing(half):
        lean, found = outcome(model), outcome(half, autocast=True)
    assert lean[2] < exact[2] and found[2] < stock[2]
    errors = [sum((a - b).norm() for a, b in zip(each[1], exact[1], strict=True)) for each in (found, stock)]
    assert errors[0] < 1.25 * errors[1]


def test_compiled_layers_take_rows_of_any_length(train):
    graphs, seen = [], []

    @torch._dynamo.register_backend
    def counted(graph, inputs):
        graphs.append(graph)
        return graph.forward

    class Count(Callback):
        def on_log(self, logs):
            seen.append(len(graphs))

    flags = {
        "dataset": CHATS[:6],
        "per_device_train_batch_size": 1,
        "adam_epsilon": 1e-4,
        "lora_target": "v_proj",
    }
    compiled, plain = (
        train([Count()], torch_compile=True, torch_compile_backend="counted", **flags),
        train(**flags),
    )
    assert len(seen) == 6 and set(seen) == {len(graphs)} and graphs
    assert curve(compiled.history) == pytest.approx(curve(plain.history), abs=1e-5)
    torch.testing.assert_close(
        saved_weights(compiled.output_dir), saved_weights(plain.output_dir), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(logits(load_plain(compiled.output_dir)), logits(compiled.model))


def test_quantized_layers_without_lora_may_feed_one_with_it(train):
    flags = {"quantization_bit": 4, "bf16": True, "upcast_layernorm": True, "lora_target": "down_proj"}
    assert curve(train(**flags).history, "grad_norm")[0] > 0
