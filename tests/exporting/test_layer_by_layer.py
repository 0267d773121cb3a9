"""An export reads one layer at a time, and gives what peft's merge of the whole model does."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmtune.commands.export import trained
from llmtune.models.loading.layered import LeftOut
from reference import load_plain, saved_weights
from tiny import save_model


@pytest.fixture(autouse=True)
def layers_loaded(monkeypatch):
    """Makes each load take one layer, as it does for a large model, and counts the layers of each."""
    monkeypatch.setattr("llmtune.models.loading.layered._NUMBERS_AT_ONCE", 1)
    counts, real = [], trained.load_base

    def load_base(*arguments):
        model = real(*arguments)
        counts.append(
            model.config.num_hidden_layers - sum(isinstance(module, LeftOut) for module in model.modules())
        )
        return model

    monkeypatch.setattr(trained, "load_base", load_base)
    return counts


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "additional_target": "input_layernorm,lm_head"}),
        ("llama", {"finetuning_type": "oft", "oft_block_size": 8}),
        ("gpt2", {}),
        ("qwen3_moe", {"lora_config": {"target_parameters": ["gate_up_proj", "down_proj"]}}),
    ],
    ids=["lora", "dora", "oft", "conv1d", "experts"],
)
def test_the_files_are_those_that_peft_and_transformers_save(
    family, flags, train, export, layers_loaded, tmp_path
):
    run = train(model_name_or_path=save_model(tmp_path / "base", family, num_hidden_layers=3), **flags)
    load_plain(run.output_dir).merge_and_unload().save_pretrained(tmp_path / "stock")
    torch.testing.assert_close(saved_weights(export(run)), saved_weights(tmp_path / "stock"))
    assert max(layers_loaded) == 1


def test_a_quantized_layer_is_quantized_once(train, export, layers_loaded):
    export(train(quantization_bit=4), export_device="cpu")
    assert sum(layers_loaded) == 2 and max(layers_loaded) == 1


def test_shards_stay_within_their_size_and_load(export, sft_run):
    folder = export(sft_run, export_size=6e-5)
    files = list(folder.glob("model-*-of-*.safetensors"))
    assert len(files) > 1 and all(file.stat().st_size < 6e4 + 4096 for file in files)
    expected = load_plain(sft_run).merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("bits", [None, 4])
def test_a_gpu_gives_the_cpus_export(bits, train, export):
    run = train(quantization_bit=bits)
    weights = (saved_weights(export(run, export_device=device)) for device in (None, "cpu"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
