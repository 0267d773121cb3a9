import json
import shutil
import weakref

import pytest
import torch
import yaml
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.models.auxiliary import frozen_copy
from llmtune.models.modules import count_parameters
from mishaps import Crash
from processes import as_flags
from reference import PROMPT, adapted, assert_same, curve, load_plain, logits, mean_loss, plain_answer
from sweeps import sweep
from tiny import CHATS, PAIRS, save_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", router_aux_loss_coef=0.0)


def stock(folder, run=None, device="cpu", experts=True):
    """transformers quantizes the linear layers, and the experts are rounded to 4 bits by hand."""
    options = {"quantization_config": BitsAndBytesConfig(**NF4), "device_map": device, "use_kernels": False}
    model = load_plain(folder, **options)
    for module in list(model.modules()):
        module.support_avx512bf16_for_cpu = False  # that kernel needs larger layers
        for weight in module.parameters(recurse=False):
            if experts and weight.ndim == 3:
                packed = quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True)
                weight.data = dequantize_4bit(*packed)
    return PeftModel.from_pretrained(model, run, is_trainable=True) if run else model


def expert_types(model):
    return {weight.dtype for name, weight in model.named_parameters() if name.endswith(".down_proj")}


def first_experts(model):
    return model.get_base_model().model.layers[0].mlp.experts.get_base_layer()


def as_released(run):
    """Takes out of a run what earlier releases did not record, and gives it their version."""
    unrecorded = "quantize_experts", "lora_expert_rank", "interleave_by", "deduplicate"
    for file in run.glob("**/llmtune.yaml"):
        lines = file.read_text().replace("format_version: 3", "format_version: 2").splitlines(keepends=True)
        file.write_text("".join(line for line in lines if not line.startswith(unrecorded)))
    for file in run.glob("*/checkpoint.json"):
        record = json.loads(file.read_text())
        record["identity"] = {
            name: value for name, value in record["identity"].items() if name not in unrecorded
        }
        record["sizes"]["llmtune.yaml"] = (file.parent / "llmtune.yaml").stat().st_size
        record["progress"]["budget"] = record["progress"]["micro_batch_tokens"]
        record |= {"format_version": 2, "digests": {}, "record_digest": None}
        file.write_text(json.dumps(record))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", sweep(["qwen3_moe", "gpt_oss", "deepseek_v3"], quick=["qwen3_moe"]))
def test_4_bit_experts_train_and_export(family, device, train, dump, export, chats, tmp_path):
    model = save_model(tmp_path / family, family)
    flags = {"quantization_bit": 4, "per_device_train_batch_size": 8, "moe_aux_loss_coef": 0}
    result = train(model_name_or_path=model, num_train_epochs=2, use_cpu=device == "cpu", **flags)
    sequences = [(line["input_ids"], line["labels"]) for line in dump(chats)]
    first, last = curve(result.history)
    expected = mean_loss(stock(model, device=device), sequences).item()
    assert last < first == pytest.approx(expected, abs=1e-4 if device == "cpu" else 1e-3)
    assert expert_types(result.model) == {torch.uint8}
    assert_same(result.model, stock(model, result.output_dir, device), atol=1e-3)
    assert_same(load_plain(export(result, export_device=device)), result.model, atol=1e-3)
    card = (result.output_dir / "README.md").read_text()
    assert "including the fused experts" in card and "loads the fused experts unquantized" in card


@pytest.mark.parametrize("device", DEVICES)
def test_4_bit_experts_run_in_bf16_with_checkpointing(device, moe, train, export):
    flags = {"model_name_or_path": moe, "quantization_bit": 4, "bf16": True, "use_cpu": device == "cpu"}
    plain, result = (train(activation_checkpointing=is_on, **flags) for is_on in (False, True))
    assert curve(result.history, "grad_norm") == pytest.approx(curve(plain.history, "grad_norm"), rel=0.05)
    assert (logits(load_plain(export(result))) - logits(result.model)).abs().mean() < 0.05


def test_the_gradient_is_right_and_no_dequantized_expert_is_kept(moe, train, monkeypatch):
    result = train(model_name_or_path=moe, quantization_bit=4)
    made = []

    def watched(*args, **kwargs):
        assert all(reference() is None for reference in made)
        if (weight := dequantize_4bit(*args, **kwargs)).ndim == 3:
            made.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr("bitsandbytes.functional.dequantize_4bit", watched)
    gradients = []
    for model in (result.model, stock(moe, result.output_dir)):
        model.set_requires_grad("default", True)
        loss = model.train()(input_ids=PROMPT, labels=PROMPT).loss
        assert made and all(reference() is None for reference in made)
        gradients.append(
            torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
        )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_experts_are_packed_before_they_enter_the_model(moe, train):
    seen = set()

    def note(module, name, weight):
        if name == "down_proj" and not weight.is_meta:
            seen.add(weight.dtype)

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        train(model_name_or_path=moe, quantization_bit=4)
    assert seen == {torch.uint8}


@pytest.mark.cuda
def test_the_gpu_never_holds_all_experts_in_16_bits(train, tmp_path):
    sizes = {"hidden_size": 512, "num_experts": 64, "moe_intermediate_size": 512, "num_hidden_layers": 16}
    model = save_model(tmp_path / "wide", "qwen3_moe", initializer_range=0.02, **sizes)
    in_16_bits = 16 * 64 * 3 * 512 * 512 * 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(model_name_or_path=model, quantization_bit=4, bf16=True, use_cpu=False)
    assert torch.cuda.max_memory_allocated() - before < 0.7 * in_16_bits


@pytest.mark.parametrize(
    "flags",
    [{"quantization_bit": 4}, {"quantization_bit": 4, "quantize_experts": False}, {"quantization_bit": 8}],
    ids=str,
)
def test_the_counts_and_the_forecast_are_those_of_the_model(flags, settings, train, capsys, tmp_path):
    flags = flags | {"model_name_or_path": save_model(tmp_path / "wide", "qwen3_moe", num_experts=64)}
    assert main(["check", *as_flags(settings(**flags)), "--json"]) == 0
    found, model = json.loads(capsys.readouterr().out), train(**flags).model
    states = [weight.quant_state for weight in model.parameters() if hasattr(weight, "quant_state")]
    actual_bytes = sum(weight.nbytes for weight in model.parameters()) + sum(
        state.absmax.nbytes for state in states
    )
    assert found["memory"]["parts"]["weights"] == pytest.approx(actual_bytes, rel=0.005)
    assert ("except for" in found["summary"]["weights"]) == (expert_types(model) == {torch.float32})
    assert count_parameters(model) == count_parameters(train(**flags | {"quantization_bit": 0}).model)


def test_every_stage_shares_one_copy_of_the_experts(moe, chain, predict):
    *_, ppo = chain({"model_name_or_path": moe, "quantization_bit": 4})
    assert "on the policy's weights" in (ppo.output_dir / "README.md").read_text()
    expected = stock(moe, ppo.output_dir)
    [line] = predict(ppo.output_dir, CHATS[:1], max_new_tokens=8, temperature=0)
    assert plain_answer(expected.eval(), ppo.tokenizer, CHATS[0]["messages"][:1]) in line.values()
    twin = frozen_copy(ppo.model)
    original, copied = (first_experts(model) for model in (ppo.model, twin))
    assert copied.down_proj is original.down_proj and copied.forward.args == (copied,)
    assert_same(twin, expected)


def test_a_reference_in_4_bits_follows_the_flag(moe, train):
    flags = {"stage": "dpo", "dataset": PAIRS, "model_name_or_path": moe, "ref_model_quantization_bit": 4}
    for ref_model in (None, moe):
        for experts, words in ((None, "including"), (False, "except for")):
            run = train(ref_model=ref_model, quantize_experts=experts, **flags).output_dir
            assert f"{words} the fused experts" in (run / "README.md").read_text()


def test_experts_that_are_trained_whole_stay_unquantized_aloud(moe, train, caplog):
    flags = {"model_name_or_path": moe, "quantization_bit": 4, "additional_target": "experts"}
    assert "experts" not in adapted(train(**flags).model) and "are not quantized" in caplog.text
    with pytest.raises(UsageError, match="cannot go with --additional_target experts"):
        train(quantize_experts=True, **flags)


def test_what_cannot_go_with_4_bit_experts_is_refused(moe, train, monkeypatch):
    four = {"model_name_or_path": moe, "quantization_bit": 4}
    for flags, message in (
        ({"quantization_bit": 8, "quantize_experts": True}, "no effect without --quantization_bit 4"),
        ({"use_kernels": True}, "cannot go with 4-bit experts"),
        ({"additional_target": "mlp"}, "takes in 4-bit experts"),
        ({"model_name_or_path": train(**four).model, "quantization_bit": None}, "cannot be given in memory"),
    ):
        with pytest.raises(UsageError, match=message):
            train(**four | flags)
    monkeypatch.setattr("llmtune.models.loading.quantization._MOST_NUMBERS", 4000)
    with pytest.raises(UsageError, match="tensors of 4,096 numbers"):
        train(**four)


def test_experts_that_are_missing_or_misshapen_are_named(moe, train, tmp_path):
    folder = shutil.copytree(moe, tmp_path / "broken")
    weights = load_file(moe / "model.safetensors")
    narrow = {key: weight[:16] if "down_proj" in key else weight for key, weight in weights.items()}
    absent = {key: weight for key, weight in weights.items() if "down_proj" not in key}
    for broken, message in ((narrow, r"down_proj in .* has the shape \[4, 16, 16\]"), (absent, "lacks 2")):
        save_file(broken, folder / "model.safetensors", {"format": "pt"})
        with pytest.raises(UsageError, match=message):
            train(model_name_or_path=folder, quantization_bit=4)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_released_run_keeps_its_16_bit_experts(overwrite, moe, train, export, tmp_path):
    command = {"model_name_or_path": moe, "quantization_bit": 4, "save_steps": 1, "num_train_epochs": 2}
    released = {"quantize_experts": False, "lora_expert_rank": 0}
    unbroken = train(**released, **command)
    command |= {"output_dir": (run := tmp_path / "released"), "overwrite_output_dir": overwrite}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **released, **command)
    as_released(run)
    if not overwrite:
        with pytest.raises(UsageError, match="--quantize_experts was false"):
            train(quantize_experts=True, **command)
        with pytest.raises(UsageError, match="--lora_expert_rank was 0"):
            train(lora_expert_rank=2, **command)
        with pytest.raises(UsageError, match="--deduplicate was false"):
            train(deduplicate=True, **command)
        with pytest.raises(UsageError, match='--interleave_by was "examples"'):
            train(interleave_by="tokens", **command)
    with pytest.raises(ConnectionAbortedError):
        train([Crash(4)], **command)
    assert_same(train(**command).model, unbroken.model)
    assert yaml.safe_load((run / "llmtune.yaml").read_text())["quantize_experts"] is False
    as_released(run)
    assert_same(load_plain(export(run)), stock(moe, run, experts=False))
    assert expert_types(train(model_name_or_path=run).model) == {torch.float32}


def test_a_run_with_4_bit_experts_resumes(moe, train, tmp_path):
    command = {"model_name_or_path": moe, "quantization_bit": 4, "save_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=tmp_path / "stopped", **command)
    assert_same(train(output_dir=tmp_path / "stopped", **command).model, train(**command).model)
