import json

import pytest
import torch
from transformers import Mxfp4Config

from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.core.config.model_options import LoaderConfig
from llmtune.distributed.precision import Precision
from llmtune.models.loading.loader import load_base
from llmtune.models.loading.opening import open_model
from llmtune.models.placement import Placement
from mishaps import Crash
from processes import as_flags
from reference import assert_same, curve, load_plain
from tiny import CHATS, save_mxfp4

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture
def gpt_oss(tmp_path, monkeypatch):
    """With Triton, as on a GPU, transformers keeps MXFP4 unless it is told otherwise."""
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return save_mxfp4(tmp_path / "published", tmp_path / "plain")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full", "freeze"])
def test_it_trains_and_exports_as_its_dequantized_twin(method, device, gpt_oss, train, export):
    flags = {"finetuning_type": method, "use_cpu": device == "cpu", "learning_rate": 1e-3}
    result, twin = (train(model_name_or_path=folder, **flags) for folder in gpt_oss)
    assert curve(result.history) == pytest.approx(curve(twin.history), abs=1e-4)
    assert "weights: dequantized from MXFP4" in (result.output_dir / "README.md").read_text()
    exported = load_plain(export(result, export_dtype="float32", export_device=device))
    assert not hasattr(exported.config, "quantization_config")
    assert_same(exported, result.model, atol=1e-3)


def test_the_published_model_exports_in_bf16_without_loss(gpt_oss, export):
    published, plain = gpt_oss
    exported = load_plain(export(published))
    assert exported.dtype == torch.bfloat16
    torch.testing.assert_close(exported.state_dict(), load_plain(plain).state_dict(), atol=0, rtol=0)


def test_the_other_commands_take_it(gpt_oss, train, predict, export):
    published, plain = gpt_oss
    assert predict(published, CHATS[:2], max_new_tokens=4) == predict(plain, CHATS[:2], max_new_tokens=4)
    prefix = {"finetuning_type": "prefix", "moe_aux_loss_coef": 0, "quantization_bit": 0}
    assert curve(train(model_name_or_path=published, **prefix).history)
    text = {"stage": "pt", "dataset": [{"text": "Fog."}]}
    anew = train(model_name_or_path=published, train_from_scratch=True, **text)
    assert_same(load_plain(anew.output_dir), anew.model)
    dequantized = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    in_memory = train(model_name_or_path=load_plain(published, **dequantized))
    assert not (in_memory.output_dir / "base").exists()
    rescaled = train(model_name_or_path=published, rope_scaling="linear", rope_factor=2)  # keeps its base
    assert_same(load_plain(export(rescaled, export_dtype="float32")), rescaled.model)


def test_the_forecast_counts_the_dequantized_weights(gpt_oss, settings, train, capsys):
    flags = {"model_name_or_path": gpt_oss[0], "bf16": True}
    assert main(["check", *as_flags(settings(**flags)), "--json"]) == 0
    forecast = json.loads(capsys.readouterr().out)["memory"]["parts"]["weights"]
    assert forecast == pytest.approx(
        sum(weight.nbytes for weight in train(**flags).model.parameters()), rel=0.02
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("experts", [True, False])
def test_it_is_quantized_as_its_dequantized_twin(experts, device, gpt_oss, train, export):
    flags = {"quantization_bit": 4, "quantize_experts": experts, "use_cpu": device == "cpu", "bf16": True}
    result, twin = (train(model_name_or_path=folder, learning_rate=1e-3, **flags) for folder in gpt_oss)
    assert curve(result.history)[0] == pytest.approx(curve(twin.history)[0], abs=1e-4)
    assert (
        result.model.get_base_model().model.layers[0].mlp.experts.get_base_layer().down_proj.dtype
        == torch.uint8
    ) == experts
    options = {"export_dtype": "float32", "export_device": device}
    assert_same(load_plain(export(result, **options)), load_plain(export(twin, **options)), atol=0.05)
    card = (result.output_dir / "README.md").read_text()
    assert "Mxfp4Config(dequantize=True)" in card and "BitsAndBytesConfig" not in card
    with pytest.raises(UsageError, match="cannot be loaded in 8 bits"):
        train(model_name_or_path=gpt_oss[0], quantization_bit=8)


def test_zero_3_is_refused(gpt_oss):
    options = LoaderConfig(model_name_or_path=str(gpt_oss[0]))
    sharded = Placement(torch.device("cpu"), Precision(torch.float32, torch.float32), zero3={"stage": 3})
    with pytest.raises(UsageError, match="Use zero2, or start from the 16-bit model"):
        load_base(open_model(options), sharded)


def test_a_full_run_resumes(gpt_oss, train, tmp_path):
    flags = {"model_name_or_path": gpt_oss[0], "finetuning_type": "full", "save_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=tmp_path / "stopped", **flags)
    assert_same(train(output_dir=tmp_path / "stopped", **flags).model, train(**flags).model)
