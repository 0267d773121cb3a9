import copy
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import dropout
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from llmtune import Callback
from llmtune.models.kernels.formulas import formula_of, is_swiglu
from llmtune.models.kernels.fusing import Fusion, liger_operators
from reference import PROMPT, curve, load_plain, logits, saved_weights
from tiny import CHATS, make_model

MLP = SimpleNamespace(hidden_size=8, intermediate_size=16, hidden_act="silu", mlp_bias=False)


def fusing(*arguments):
    return Fusion(*arguments).applied()


def adapted(family="llama", **options):
    settings = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **options)
    model = get_peft_model(make_model(family), settings)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model.train(family != "gpt2")


def outcome(model, autocast=False):
    """Returns the logits, the gradients, and the bytes of activations that were kept for them."""
    saved, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    torch.manual_seed(0)
    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast("cpu", enabled=autocast),
    ):
        output = model(input_ids=PROMPT.repeat(4, 1)).logits.float()
    gradients = torch.autograd.grad(
        output.square().mean(), [weight for weight in model.parameters() if weight.requires_grad]
    )
    return (
        output,
        gradients,
        sum(storage.nbytes() for address, storage in saved.items() if address not in weights),
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "qwen2", "qwen3", "gemma2", "glm", "gpt2")),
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
    for weight in (parameter for parameter in half.parameters() if not parameter.requires_grad):
        weight.data = weight.data.bfloat16()
    exact, stock = outcome(model), outcome(half, autocast=True)
    with fusing(model), fusing(half):
        lean, found = outcome(model), outcome(half, autocast=True)
    assert lean[2] < exact[2] and found[2] < stock[2]
    errors = [
        sum((a - b).norm() for a, b in zip(result[1], exact[1], strict=True)) for result in (found, stock)
    ]
    assert errors[0] < 1.25 * errors[1]


def is_fused(module):
    with fusing(module, ["RMSNorm", "SwiGLU"]):
        return "forward" in vars(module)


def look_alike(kind, forward):
    """Returns a module with the parts of Llama's norm or MLP, in a new class with this forward method."""
    return type("LookAlike", (kind,), {"forward": forward})(MLP if kind is LlamaMLP else 8)


def swiglu(mlp, x, change=lambda gate: gate):
    return mlp.down_proj(mlp.up_proj(x) * mlp.act_fn(change(mlp.gate_proj(x))))


def rms_norm(norm, x, change=lambda scale: scale):
    wide = x.float()
    scale = (wide.square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
    return (change(scale) * wide).type_as(x) * norm.weight


LOOK_ALIKES = {
    "multiplier": (LlamaMLP, lambda mlp, x: swiglu(mlp, x) * 1.00001),
    "high clamp": (LlamaMLP, lambda mlp, x: swiglu(mlp, x, lambda gate: gate.clamp(max=1e5))),
    "dropout": (LlamaMLP, lambda mlp, x: dropout(swiglu(mlp, x), 0.001, mlp.training)),
    "fp32 gate": (LlamaMLP, lambda mlp, x: swiglu(mlp, x, lambda gate: gate.float()).type_as(x)),
    "swapped": (LlamaMLP, lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x))),
    "optional residual": (LlamaMLP, lambda mlp, x, residual=0: swiglu(mlp, x) + residual),
    "bias": (LlamaRMSNorm, lambda norm, x: rms_norm(norm, x) + getattr(norm, "bias", 0)),
    "other gradient": (LlamaRMSNorm, lambda norm, x: rms_norm(norm, x, torch.detach)),
    "rounds as OLMo 2": (LlamaRMSNorm, Olmo2RMSNorm.forward),
    "rounds as T5": (LlamaRMSNorm, T5LayerNorm.forward),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_not_fused_and_no_random_number_is_drawn(name):
    module = look_alike(*LOOK_ALIKES[name]).eval()
    module.bias = torch.nn.Parameter(torch.ones(8))
    state = torch.get_rng_state()
    assert not is_fused(module) and torch.equal(torch.get_rng_state(), state)


def stock_class(family, name):
    return getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)


@pytest.mark.parametrize(
    ("family", "name", "formula"),
    [
        ("qwen3", "Qwen3RMSNorm", LlamaRMSNorm),
        ("llama4", "Llama4TextRMSNorm", LlamaRMSNorm),
        ("qwen3_next", "Qwen3NextRMSNorm", GemmaRMSNorm),
        ("mistral", "MistralMLP", LlamaMLP),
        ("qwen2_5_vl", "Qwen2_5_VLMLP", LlamaMLP),
        ("falcon_h1", "FalconH1MLP", LlamaMLP),
        ("step3p7", "Step3p7MLP", LlamaMLP),
        ("bailing_hybrid", "BailingHybridMLP", LlamaMLP),
    ],
)
def test_another_familys_module_computes_the_formula_that_it_is_taken_for(family, name, formula):
    kind = stock_class(family, name)
    module = formula(MLP if formula is LlamaMLP else 8).bfloat16()
    for weight in module.parameters():
        weight.data.uniform_(-2, 2)
    inputs = (100 * torch.randn(5, 8)).bfloat16()
    expected = module(inputs)
    module.__class__ = kind
    vars(module).update(limit=None, gate_multiplier=1.0, down_multiplier=1.0)
    assert formula_of(module) is formula and module(inputs).equal(expected)


def test_layers_of_one_class_are_told_apart_by_their_attributes():
    kind = stock_class("falcon_h1", "FalconH1MLP")
    configs = (
        SimpleNamespace(**vars(MLP), mlp_multipliers=pair) for pair in ([1.0, 1.0], [0.5, 1.0], [1.0, 2.0])
    )
    assert [is_swiglu(kind(config)) for config in configs] == [True, False, False]


@pytest.mark.parametrize(
    ("family", "operators"),
    [("qwen2", ["RMSNorm", "RoPE", "SwiGLU"]), ("gemma2", ["RMSNorm", "RoPE"]), ("glm", ["RMSNorm"])],
)
def test_operators_are_found_without_weights(family, operators):
    with torch.device("meta"):
        assert liger_operators(make_model(family)) == operators


@pytest.mark.slow
def test_compiled_layers_take_micro_batches_of_any_length(train):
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


def test_layers_that_usually_share_an_input_may_get_different_ones():
    model = adapted()
    attention, (first, second) = model.get_decoder().layers[0].self_attn, torch.randn(2, 1, 5, 32)
    expected = attention.q_proj(first), attention.k_proj(second), attention.k_proj(first)
    with fusing(model):
        found = attention.q_proj(first), attention.k_proj(second), attention.k_proj(first)
    torch.testing.assert_close(found, expected)


def test_a_plan_follows_the_weights_and_the_adapters_switches():
    model = adapted()
    fusion = Fusion(model)

    def assert_like_peft():
        with fusion.applied():
            found = logits(model)
        torch.testing.assert_close(found, logits(model), atol=1e-5, rtol=1e-4)

    assert_like_peft()
    layer = model.get_decoder().layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data.mul_(2)
    assert_like_peft()
    layer.set_scale("default", 0.1)
    assert_like_peft()
    with model.disable_adapter():
        assert_like_peft()
