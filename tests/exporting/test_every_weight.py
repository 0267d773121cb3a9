"""Whatever a base holds and a run did not train reaches the export unchanged."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import llmtune
from tiny import VOCABULARY, make_model, make_tokenizer, save_model, save_multimodal
from tiny_published import add_draft_layer

NEW_TOKEN = {
    "dataset": [{"prompt": "Is <buoy> red?", "completion": "<buoy> is."}],
    "new_special_tokens": "<buoy>",
}
PER_LAYER = {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "global_head_dim": 16,
}
PER_LAYER |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


def weights_of(folder):
    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


def assert_unchanged(folder, expected):
    found = weights_of(folder)
    assert expected
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=0, rtol=0)


@pytest.fixture(scope="module")
def qwen35(tmp_path_factory):
    """Like the published one, it has a tower and a draft layer, and only its decay rates are in fp32."""
    folder = save_multimodal(tmp_path_factory.mktemp("qwen35"), "qwen3_5")
    weights = {
        name: weight if "A_log" in name else weight.bfloat16() for name, weight in weights_of(folder).items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    AutoConfig.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder)
    add_draft_layer(folder)
    (folder / "video_preprocessor_config.json").write_text('{"fps": 3}')
    return folder


@pytest.mark.parametrize(
    "runs",
    [
        [{}],
        [{"quantization_bit": 4}],
        [{"finetuning_type": "full"}, {"use_dora": True}, {"finetuning_type": "oft", "oft_block_size": 8}],
    ],
    ids=["lora", "qlora", "full, and then an adapter that is merged into a kept base"],
)
def test_the_draft_layer_and_the_tower_reach_the_export(runs, qwen35, train, export):
    model = qwen35
    for flags in runs:
        model = train(model_name_or_path=model, max_steps=1, **flags).output_dir
    folder = export(model, export_dtype="bfloat16")
    base, untrained = weights_of(qwen35), ("mtp.", "visual.", *(["A_log"] if len(runs) == 1 else []))
    assert weights_of(folder).keys() == base.keys()
    assert_unchanged(folder, {name: base[name] for name in base if any(part in name for part in untrained)})
    assert (folder / "video_preprocessor_config.json").read_text() == '{"fps": 3}'


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_draft_layer_among_the_layers_is_kept_and_its_tables_grow(method, train, export, tmp_path):
    """GLM numbers it after its last layer, and gives it embeddings. Its routers' biases need fp32."""
    base = save_model(tmp_path / "base", "glm4_moe", num_hidden_layers=3, num_nextn_predict_layers=1)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    tables = {
        f"model.layers.2.{name}.weight": torch.randn(VOCABULARY, 32)
        for name in ("embed_tokens", "shared_head.head")
    }
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": torch.rand(4) / 100}
    save_file(weights_of(base) | tables | bias, base / "model.safetensors", {"format": "pt"})
    run = train(model_name_or_path=base, finetuning_type=method, max_steps=1, **NEW_TOKEN)
    draft = {name: weight for name, weight in weights_of(base).items() if ".layers.2." in name}
    grown = {name: torch.cat([table, table.mean(0, keepdim=True)]) for name, table in tables.items()}
    assert_unchanged(export(run, export_dtype="float16"), draft | grown | bias)


@pytest.mark.parametrize(
    ("family", "method"), [("gemma4", "lora"), ("gemma4_text", "freeze"), ("deepseek_v4", "lora")]
)
def test_every_table_gets_a_new_tokens_row(family, method, train, export, tmp_path):
    base, kind = tmp_path / "base", AutoModelForCausalLM
    if family == "gemma4":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision = sizes | {
            "intermediate_size": 16,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 8,
        }
        text = make_model("gemma4_text", pad_token_id=1, **PER_LAYER).config.to_dict()
        config = AutoConfig.for_model(family, text_config=text, vision_config=vision, audio_config=sizes)
        (kind := AutoModelForImageTextToText).from_config(config).save_pretrained(base)
        make_tokenizer().save_pretrained(base)
    else:
        sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 32}
        sizes |= {
            "q_lora_rank": 8,
            "o_lora_rank": 8,
            "o_groups": 2,
            "num_key_value_heads": 1,
            "index_n_heads": 2,
        }
        save_model(base, family, **PER_LAYER if family == "gemma4_text" else sizes)
    run = train(model_name_or_path=base, finetuning_type=method, max_steps=2, **NEW_TOKEN).output_dir
    exported, before = weights_of(folder := export(run)), weights_of(base)
    tables = [name for name, weight in before.items() if weight.shape[:1] == (VOCABULARY,)]
    assert len(tables) > 1 and all(len(exported[name]) == VOCABULARY + 1 for name in tables)
    for name in (name for name in tables if "per_layer" in name):
        assert not exported[name][-1].allclose(before[name].mean(0), atol=1e-3)  # it was trained
    losses = [
        llmtune.evaluate(model, dataset=NEW_TOKEN["dataset"], task="loss", bf16=False)
        for model in (run, folder)
    ]
    assert losses[0].metrics["loss"] == pytest.approx(losses[1].metrics["loss"], abs=1e-4)
    if family == "gemma4":
        assert_unchanged(folder, {name: before[name] for name in before if "_tower" in name})
        (stock := kind.from_pretrained(base)).resize_token_embeddings(VOCABULARY + 1)
        ids = torch.tensor([[5, VOCABULARY, 6]])
        torch.testing.assert_close(
            PeftModel.from_pretrained(stock, run)(input_ids=ids).logits,
            kind.from_pretrained(folder)(input_ids=ids).logits,
            atol=1e-4,
            rtol=0,
        )
