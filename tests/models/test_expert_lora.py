import json
import math
import re

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Params4bit
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import ParamWrapper
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.models.experts import compute_from_factors
from llmtune.models.modules import count_parameters
from llmtune.models.weights import adapter_of
from llmtune.rl.vllm_experts import for_vllm
from mishaps import Crash
from processes import as_flags
from reference import PROMPT, adapted, assert_same, load_plain, logits
from tiny import FAMILIES, WITH_SHARED_EXPERTS, make_model, save_model

SEVEN = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
BOTH = ("gate_up_proj", "down_proj")
IN_CI = ("deepseek_v3", "llama4_text", "nemotron_h")
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "qwen3_moe": {},
    "gpt_oss": {},
    "llama4_text": {},
    "deepseek_v3": {},
    "glm4_moe": {},
    "qwen3_next": {},
    "qwen3_5_moe_text": FAMILIES["qwen3_next"],
    "glm4_moe_lite": WITH_SHARED_EXPERTS["deepseek_v3"],
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "nemotron_h": ROUTED
    | {
        "layer_types": ["linear_attention", "moe", "full_attention"],
        "moe_shared_expert_intermediate_size": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 8,
    },
}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


def with_random_lora(family, rank=3, **changes):
    model = make_model(family, **MIXTURES[family] | changes)
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(weight)
    tensors = [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
    assert tensors
    lora = LoraConfig(r=rank, target_modules=["o_proj"], target_parameters=tensors, init_lora_weights=False)
    return get_peft_model(model, lora)


def gradients(model):
    loss = model(input_ids=(ids := PROMPT.to(model.device)), labels=ids, use_cache=False).loss
    return loss, *torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def expert_ranks(model):
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, ParamWrapper))
    return {(int(name.split(".")[4]), layer.parameter_name): layer.r["default"] for name, layer in layers}


@pytest.mark.parametrize("family", MIXTURES)
def test_the_loss_and_the_gradients_are_pefts(family):
    model = with_random_lora(family)
    expected = gradients(model)
    with model.disable_adapter():
        without = logits(model)
    compute_from_factors(model)
    torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-3)
    with model.disable_adapter():
        assert logits(model).equal(without)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("experts", "rank"), [(64, 1), (64, 8), (7, 5), (4, 40)])
def test_blocks_of_any_size_and_idle_experts_in_bf16(experts, rank, device):
    layer = (
        with_random_lora("qwen3_moe", rank, num_experts=experts).base_model.model.model.layers[0].mlp.experts
    )
    hidden, weights = torch.randn(9, 32, device=device), torch.rand(9, 2, device=device)
    chosen = torch.randint(1, experts // 2, (9, 2), device=device)
    trained = [hidden.requires_grad_(), weights.requires_grad_()]
    trained += [weight for weight in layer.to(device).parameters() if weight.requires_grad]

    def run(dtype):
        output = layer(hidden.to(dtype), chosen, weights).float()
        with torch.no_grad():
            decoded = layer(hidden[:1].to(dtype), chosen[:1], weights[:1]).float()
        return output, decoded, *torch.autograd.grad(output.square().sum(), trained)

    expected = run(torch.float32)
    layer.get_base_layer().bfloat16()
    compute_from_factors(layer)
    for found, wanted in zip(run(torch.bfloat16), expected, strict=True):
        assert (found - wanted).norm() < 0.03 * wanted.norm()


def test_the_backward_pass_keeps_hardly_more_than_for_frozen_experts():
    def saved_bytes(model):
        saved, weights = {}, {weight.data_ptr() for weight in model.parameters()}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(input_ids=PROMPT.repeat(4, 1))
        return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)

    model = with_random_lora("qwen3_moe", 1, hidden_size=128, moe_intermediate_size=128)
    frozen = make_model("qwen3_moe", hidden_size=128, moe_intermediate_size=128)
    frozen_bytes = saved_bytes(get_peft_model(frozen, LoraConfig(r=1, target_modules=["o_proj"])))
    experts_bytes = 2 * 4 * 3 * 128 * 128 * 4
    assert saved_bytes(model) - frozen_bytes > experts_bytes
    compute_from_factors(model)
    assert saved_bytes(model) - frozen_bytes < 0.01 * experts_bytes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("double", [True, False])
def test_one_token_dequantizes_only_its_own_experts(double, device, monkeypatch):
    model = with_random_lora("gpt_oss", num_local_experts=16, hidden_size=64, intermediate_size=64).to(device)
    layer = model.base_model.model.model.layers[0].mlp.experts
    experts, packed, sizes = layer.get_base_layer(), {}, []
    for name in BOTH:
        weight = getattr(experts, name)
        data, state = quantize_4bit(weight.data, quant_type="nf4", compress_statistics=double)
        weight.data = dequantize_4bit(data, state)
        packed[name] = Params4bit(data, quant_state=state, bnb_quantized=True)
    inputs = [tensor.to(device) for tensor in (torch.randn(1, 64), torch.tensor([[9, 2]]), torch.rand(1, 2))]
    expected = layer(*inputs)

    def watched(data, state):
        sizes.append(state.shape[0])
        return dequantize_4bit(data, state)

    monkeypatch.setattr("bitsandbytes.functional.dequantize_4bit", watched)
    for name, value in (packed | {"compute_dtype": torch.float32}).items():
        setattr(experts, name, value)
    compute_from_factors(layer)
    with torch.no_grad():
        torch.testing.assert_close(layer(*inputs), expected, atol=1e-4, rtol=1e-4)
    assert sizes == [2, 2]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "nemotron_h"])
def test_vllm_gets_an_update_for_each_matrix_of_the_checkpoint(family, tmp_path):
    make_model(family, **MIXTURES[family]).save_pretrained(tmp_path / "base")
    model = with_random_lora(family)
    lora, weights = for_vllm(model, *adapter_of(model, None))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    base, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged"))
    matrices = [key.removesuffix(".weight") for key in base if re.search(r"experts\.\d", key)]
    assert len(matrices) == sum(".experts." in key for key in weights) / 2 > 0
    for name in matrices:
        prefix = f"base_model.model.{name.replace('backbone', 'model')}"
        a, b = (weights[f"{prefix}.lora_{side}.weight"] for side in "AB")
        pattern = get_pattern_key(lora.rank_pattern, name)
        update = b @ a * lora.alpha_pattern[pattern] / lora.rank_pattern[pattern]
        torch.testing.assert_close(base[f"{name}.weight"] + update, merged[f"{name}.weight"])


def test_no_shape_depends_on_the_routing():
    layer = with_random_lora("gpt_oss").base_model.model.model.layers[0].mlp.experts.bfloat16()
    compute_from_factors(layer)
    with FakeTensorMode(allow_non_fake_inputs=True):
        hidden = torch.empty(9, 32, dtype=torch.bfloat16, requires_grad=True)
        output = layer(hidden, torch.empty(9, 2, dtype=torch.long), torch.empty(9, 2))
        assert torch.autograd.grad(output.sum(), hidden)[0].shape == hidden.shape


@pytest.mark.parametrize("bits", [0, pytest.param(4, marks=pytest.mark.matrix)])
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in IN_CI else pytest.mark.matrix) for name in list(MIXTURES)],
)
def test_the_seven_names_train_the_experts_and_peft_loads_them(family, bits, train, export, tmp_path):
    base = save_model(tmp_path / family, family, **MIXTURES[family])
    result = train(model_name_or_path=base, lora_target=SEVEN, quantization_bit=bits)
    updates = [
        weight for name, weight in result.model.named_parameters() if "lora_B" in name and ".experts." in name
    ]
    assert len(updates) >= 2 and all(update.any() for update in updates)
    assert_same(load_plain(export(result)), result.model, atol=1e-3)
    if not bits:
        assert_same(load_plain(result.output_dir), result.model)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {(layer, name): 4 for layer in (0, 1) for name in BOTH}),
        ({"lora_target": "w2", "lora_expert_rank": 16}, {(0, "down_proj"): 16, (1, "down_proj"): 16}),
        (
            {
                "lora_config": {"layers_to_transform": [1], "rank_pattern": {"down_proj": 2}},
                "use_rslora": True,
            },
            {(1, "gate_up_proj"): 4, (1, "down_proj"): 2},
        ),
        ({"lora_config": {"target_parameters": ["down_proj"]}}, {(0, "down_proj"): 8, (1, "down_proj"): 8}),
        ({"use_dora": True}, {}),
    ],
    ids=["default", "one", "patterns", "by-hand", "dora"],
)
def test_the_flags_choose_the_tensors_and_their_rank(flags, expected, moe, train):
    result = train(model_name_or_path=moe, **flags)
    reloaded = load_plain(result.output_dir)
    assert expert_ranks(result.model) == expert_ranks(reloaded) == expected
    assert_same(reloaded, result.model)
    wrappers = (layer for layer in reloaded.modules() if isinstance(layer, ParamWrapper))
    scale = 16 / math.sqrt(8) if flags.get("use_rslora") else 2
    for layer in (layer for layer in wrappers if layer.r["default"] != 2):
        assert layer.scaling["default"] == pytest.approx(scale)


def test_check_counts_the_experts_adapter(moe, settings, train, capsys):
    assert main(["check", *as_flags(settings(model_name_or_path=moe)), "--json"]) == 0
    estimate = json.loads(capsys.readouterr().out)["memory"]["parts"]["gradients and optimizer"]
    assert estimate == 12 * count_parameters(train(model_name_or_path=moe).model)[0]


def test_dropout_goes_on_the_linear_layers_of_a_new_and_a_continued_adapter(moe, train):
    flags = {"model_name_or_path": moe, "lora_dropout": 0.25}
    first = train(**flags)
    for result in (first, train(adapter_name_or_path=first.output_dir, lora_target=SEVEN, **flags)):
        rates = [layer.p for layer in result.model.modules() if isinstance(layer, torch.nn.Dropout)]
        assert rates == [0.25] * 8 and "experts" in adapted(result.model)
        assert_same(load_plain(result.output_dir), result.model)
    with pytest.raises(UsageError, match="--lora_expert_rank has no effect: the adapter that is trained on"):
        train(adapter_name_or_path=first.output_dir, lora_expert_rank=2, **flags)


def test_a_rank_that_cannot_take_effect_is_refused(moe, train):
    for flags, message in (
        ({"use_dora": True}, "with --use_dora"),
        ({"lora_target": "q_proj"}, "where no fused"),
    ):
        with pytest.raises(UsageError, match=f"--lora_expert_rank has no effect {message}"):
            train(model_name_or_path=moe, lora_expert_rank=2, **flags)


@pytest.mark.slow
def test_a_stage_on_pefts_own_adapter_resumes(moe, train, tmp_path):
    lora = LoraConfig(r=2, target_modules=SEVEN.split(","), init_lora_weights=False, task_type="CAUSAL_LM")
    (earlier := get_peft_model(load_plain(moe), lora)).save_pretrained(tmp_path / "peft")
    command = {"model_name_or_path": tmp_path / "peft", "save_steps": 1}
    unbroken = train(**command)
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=tmp_path / "stopped", **command)
    assert_same(train(output_dir=tmp_path / "stopped", **command).model, unbroken.model)
    reloaded = load_plain(unbroken.output_dir)
    assert set(expert_ranks(reloaded).values()) == {4 + 4, 4 + 2}
    assert_same(reloaded, unbroken.model)
    unbroken.model.base_model.set_adapter("earlier1")
    assert_same(unbroken.model, earlier)


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["down_proj", f"{SEVEN},gate"])
def test_other_tensors_than_the_earlier_adapters_go_on_a_merged_base(targets, moe, train):
    result = train(model_name_or_path=train(model_name_or_path=moe).output_dir, lora_target=targets)
    assert (result.output_dir / "base").exists()
    assert_same(load_plain(result.output_dir), result.model)
