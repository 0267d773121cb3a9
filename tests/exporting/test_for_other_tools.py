"""An export keeps the files, names and types that converters and servers look for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from legacy import save_qwen, save_with_sentencepiece, write_sentencepiece
from tiny import END, make_model, make_tokenizer, save_model


def config_of(folder):
    return json.loads((folder / "tokenizer_config.json").read_bytes())


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_sentencepiece_file_and_the_added_tokens_are_kept(method, train, export, tmp_path):
    base = save_with_sentencepiece(tmp_path / "base", "phi3")
    first = train(model_name_or_path=base, finetuning_type=method, template="chatml")
    folder = export(train(model_name_or_path=first, finetuning_type=method))
    assert (folder / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    added = {token["content"]: int(key) for key, token in config_of(folder)["added_tokens_decoder"].items()}
    assert added == first.tokenizer.get_added_vocab() and END in added


def test_a_sentencepiece_file_of_another_vocabulary_is_left_out(export, tmp_path):
    write_sentencepiece(save_model(tmp_path / "base") / "tokenizer.model")
    assert not (export(tmp_path / "base") / "tokenizer.model").exists()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_phi_4_keeps_its_tokenizers_class(method, train, export, tmp_path):
    make_model("phi3").save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    (base / "tokenizer_config.json").write_text(
        json.dumps(config_of(base) | {"tokenizer_class": "GPT2Tokenizer"})
    )
    run = train(model_name_or_path=base, finetuning_type=method)
    assert config_of(run.output_dir)["tokenizer_class"] != "GPT2Tokenizer"  # as transformers saves it
    folder, text = export(run), "Two  words,\n12 é"
    assert config_of(folder)["tokenizer_class"] == "GPT2Tokenizer"
    assert AutoTokenizer.from_pretrained(folder).encode(text) == run.tokenizer.encode(text)


def test_the_first_qwen_keeps_its_type(train, export, tmp_path):
    save_qwen(base := tmp_path / "qwen")
    config = json.loads((base / "config.json").read_bytes())
    (base / "config.json").write_text(json.dumps({key: config[key] for key in config if "dtype" not in key}))
    for file in base.glob("*.safetensors"):
        save_file({name: weight.bfloat16() for name, weight in load_file(file).items()}, file)
    weights = load_file(export(train(model_name_or_path=base)) / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}


def test_plain_transformers_can_parse_an_exports_tool_calls(router, export):
    tokenizer = AutoTokenizer.from_pretrained(export(router))
    text = '<tool_call>\n{"name": "rain", "arguments": {"city": "Lima"}}\n</tool_call><|im_end|>'
    [call] = tokenizer.parse_response(text, prefix="")["tool_calls"]
    assert call["function"] == {"name": "rain", "arguments": {"city": "Lima"}}
