"""Adapters that stock peft has saved, against peft's own logits."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from llmtune import UsageError
from llmtune.core.config.model_options import LoaderConfig
from llmtune.distributed.precision import Precision
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.opening import open_model
from llmtune.models.placement import Placement
from reference import assert_same, saved_weights
from tiny import VOCABULARY, save_model, save_multimodal

WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}
SOME = {"target_modules": ["q_proj", "down_proj"]}


def saved_by_peft(base, folder, config, rows=None, kind=AutoModelForCausalLM, **options):
    model, tokenizer = kind.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if rows:
        tokenizer.add_tokens(["<new>", "<newer>"])
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return model


def loaded(folder):
    placement = Placement(torch.device("cpu"), Precision(torch.float32, torch.float32))
    return load_frozen(open_model(LoaderConfig(model_name_or_path=str(folder))), placement)


def by_card(run):
    code = re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1]
    exec(
        code.replace("path/to/this/folder", str(run)).replace("max_new_tokens=", "max_new_tokens=1 or "),
        names := {},
    )
    return names["model"]


@pytest.mark.parametrize(
    ("changes", "lora", "rows"),
    [
        ({}, WHOLE, VOCABULARY + 2),
        ({"tie_word_embeddings": True}, WHOLE, VOCABULARY + 2),
        ({}, WHOLE, VOCABULARY + 64),
        ({"vocab_size": VOCABULARY + 64}, WHOLE, VOCABULARY + 2),
        ({}, {"modules_to_save": ["embed_tokens"]}, VOCABULARY + 2),
        ({}, {}, VOCABULARY + 2),
        ({}, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, VOCABULARY + 2),
        ({}, {"task_type": None}, None),
    ],
    ids=["added", "tied", "padded", "shrunk", "one whole", "only resized", "lora on them", "no task"],
)
def test_a_lora_loads_trains_on_and_exports_with_pefts_logits(changes, lora, rows, train, export, tmp_path):
    base, adapter = save_model(tmp_path / "base", **changes), tmp_path / "adapter"
    stock = saved_by_peft(base, adapter, peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | SOME | lora), rows)
    assert_same(loaded(adapter), stock)
    assert_same(AutoModelForCausalLM.from_pretrained(export(adapter)), stock, atol=1e-3)
    run = train(
        model_name_or_path=base, adapter_name_or_path=adapter, learning_rate=0, max_steps=1
    ).output_dir
    assert_same(loaded(run), stock)
    assert_same(by_card(run), stock)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoHaConfig(**SOME),
        peft.VeraConfig(r=4, **SOME),
        peft.AdaLoraConfig(total_step=9, **SOME),
        peft.LoraConfig(use_dora=True, bias="all", rank_pattern={"q_proj": 2}, **SOME),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_load_from_pickles_too(config, chat_model, tmp_path):
    stock = saved_by_peft(chat_model, tmp_path, config, safe_serialization=False)
    assert_same(loaded(tmp_path), stock)


def test_a_misfit_names_both_sizes_and_mlx_is_named(chat_model, train, tmp_path):
    saved_by_peft(
        save_model(tmp_path / "wide", intermediate_size=64), tmp_path / "a", peft.LoraConfig(**SOME)
    )
    with pytest.raises(
        UsageError, match=r"down_proj.* has the shape \[8, 64\], and the model needs \[8, 48\]"
    ):
        train(adapter_name_or_path=tmp_path / "a")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"lora_parameters": {"rank": 8}, "num_layers": 2})
    )
    with pytest.raises(UsageError, match="is an MLX adapter"):
        train(adapter_name_or_path=tmp_path)


@pytest.fixture
def nested(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    model = AutoModelForImageTextToText.from_pretrained(base)
    model.resize_token_embeddings(len(AutoTokenizer.from_pretrained(base)), mean_resizing=False)
    model.save_pretrained(base)
    return base


@pytest.mark.parametrize("targets", ["all-linear", r".*language_model.*\.up_proj"])
def test_an_adapter_on_the_published_class_loads_on_the_nested_language_model(
    targets, nested, train, tmp_path
):
    adapter = tmp_path / "adapter"
    stock = saved_by_peft(
        nested, adapter, peft.LoraConfig(target_modules=targets), kind=AutoModelForImageTextToText
    )
    assert_same(loaded(adapter), stock)
    run = train(
        model_name_or_path=nested, adapter_name_or_path=adapter, learning_rate=0, max_steps=1
    ).output_dir
    assert_same(by_card(run), stock)


def test_our_adapter_works_on_the_published_class_and_the_former_names_still_load(nested, train):
    flags = {"model_name_or_path": nested, "max_steps": 3, "save_steps": 2, "save_total_limit": 9}
    result = train(**flags)
    run, checkpoint = result.output_dir, result.output_dir / "checkpoint-2"
    assert_same(
        peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(nested), run), result.model
    )
    assert_same(loaded(run), result.model)
    resumed = train(**flags, resume_from_checkpoint=str(checkpoint)).output_dir
    torch.testing.assert_close(saved_weights(resumed), saved_weights(run), atol=0, rtol=0)

    stock = saved_by_peft(
        nested, former := run.parent / "former", peft.LoraConfig(target_modules="all-linear")
    )
    assert not any("language_model" in key for key in load_file(former / "adapter_model.safetensors"))
    assert_same(loaded(former), stock)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_that_began_on_the_language_model_alone_resumes_on_it(method, nested, train, monkeypatch):
    flags = {"model_name_or_path": nested, "max_steps": 3, "save_steps": 2, "finetuning_type": method}
    with monkeypatch.context() as earlier:  # as releases did that read no images
        earlier.setattr("llmtune.models.vision.processor.is_multimodal", lambda _: False)
        run = train(**flags, save_total_limit=9)
    resumed = train(**flags, resume_from_checkpoint=str(run.output_dir / "checkpoint-2")).output_dir
    torch.testing.assert_close(saved_weights(resumed), saved_weights(run.output_dir), atol=0, rtol=0)
    assert_same(loaded(resumed), run.model)
