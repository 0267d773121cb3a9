"""What a server is sent must be a checkpoint that stock transformers runs as the live model."""

import pytest
import torch
from peft import LoraConfig, OFTConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llmtune.models.merged_layers import MergedLayers
from tiny import make_model

IDS = torch.tensor([[5, 9, 7, 12, 5, 30]])
TIED = {"tie_word_embeddings": True}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora(*targets, **settings):
    return LoraConfig(r=2, target_modules=["q_proj", *targets], **settings)


def assert_sent_as_it_computes(model, folder, is_tied=False):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
        expected = model.eval()(IDS).logits
    layers = MergedLayers(model, torch.float32)
    parts = [read() for read in layers]
    assert len(parts) == 1 + model.config.num_hidden_layers
    layers.save_config(folder)
    save_file({name: tensor for part in parts for name, tensor in part.items()}, folder / "model.safetensors")
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and loaded.config.tie_word_embeddings == is_tied
    torch.testing.assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert model(IDS).logits.equal(expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "changes", "adapter", "is_tied"),
    [
        ("llama", TIED, None, True),
        ("mixtral", {}, None, False),
        ("qwen2", {}, lora("down_proj", use_dora=True), False),
        ("llama", {}, lora(lora_bias=True), False),
        ("llama", {}, OFTConfig(oft_block_size=8, target_modules=["q_proj"]), False),
        ("llama", TIED, lora(trainable_token_indices=[5, 7]), True),
        ("llama", {}, lora(trainable_token_indices={"embed_tokens": [5], "lm_head": [7]}), False),
        ("llama", TIED, lora(modules_to_save=["lm_head", "input_layernorm"]), False),
        ("llama", TIED, lora("embed_tokens"), False),
        ("qwen3_moe", {}, lora(target_parameters=EXPERTS), False),
    ],
)
def test_the_layers_make_a_checkpoint_of_the_live_model(family, changes, adapter, is_tied, tmp_path):
    model = make_model(family, **changes | {"attention_bias": True} if adapter else changes)
    assert_sent_as_it_computes(get_peft_model(model, adapter) if adapter else model, tmp_path, is_tied)


def test_a_4_bit_model_is_sent_dequantized(tmp_path):
    make_model("qwen2", hidden_size=64, head_dim=16, intermediate_size=64).save_pretrained(tmp_path / "base")
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=bits)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel computes in bf16
    assert_sent_as_it_computes(get_peft_model(model, lora(use_dora=True)), tmp_path)
