"""Promise 3: a run, reloaded from disk by plain peft or transformers, gives the live model's outputs."""

import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from llmtune import UsageError
from reference import assert_same, curve, load_plain, logits
from tiny import THUMBS, make_model, make_tokenizer

FULL = {"finetuning_type": "full"}
UNCHANGED = {"learning_rate": 0}


@pytest.mark.parametrize("flags", [{}, FULL, {"template": "chatml"}, {"template": "chatml", **FULL}], ids=str)
def test_a_run_and_its_checkpoint_reload(flags, train, base_model):
    result = train(model_name_or_path=base_model, **flags)
    assert not torch.allclose(logits(result.model), logits(load_plain(base_model)), atol=1e-2)
    for folder in (result.output_dir, result.output_dir / "checkpoint-2"):
        assert_same(load_plain(folder), result.model)
        assert_same(train(model_name_or_path=folder, **UNCHANGED).model, result.model)


def test_a_bf16_run_reloads_to_rounding(train, chat_model):
    result = train(bf16=True)
    base = AutoModelForCausalLM.from_pretrained(chat_model, dtype=torch.bfloat16)
    reloaded = PeftModel.from_pretrained(base, result.output_dir)
    torch.testing.assert_close(logits(reloaded), logits(result.model), atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    "second", [{}, FULL, {"lora_rank": 3, "lora_alpha": 1, "lora_target": "q_proj"}], ids=str
)
@pytest.mark.parametrize("first", [{}, FULL, {"lora_target": "v_proj"}, {"template": "chatml"}], ids=str)
def test_a_run_on_top_of_another_outlives_it(first, second, train, base_model):
    parent = train(model_name_or_path=base_model, **first)
    assert_same(train(model_name_or_path=parent.output_dir, **second, **UNCHANGED).model, parent.model)
    child = train(model_name_or_path=parent.output_dir, **second)
    train(output_dir=parent.output_dir, overwrite_output_dir=True, seed=1, **first)
    assert_same(load_plain(child.output_dir), child.model)


def test_runs_work_after_their_folder_moves(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(output_dir="runs/first", **FULL)
    second = train(model_name_or_path="runs/first", output_dir="runs/second")
    shutil.move("runs", "moved")
    shutil.rmtree("moved/first")
    monkeypatch.chdir("moved")
    for name in ("second", "second/checkpoint-2"):
        assert_same(train(model_name_or_path=name, **UNCHANGED).model, second.model)


def test_an_adapter_can_be_continued(train):
    first = train(lora_rank=3)
    assert_same(train(adapter_name_or_path=first.output_dir, **UNCHANGED).model, first.model)
    second = train(adapter_name_or_path=first.output_dir)
    assert curve(second.history)[0] < curve(first.history)[0]
    assert load_plain(second.output_dir).active_peft_config.r == 3
    with pytest.raises(UsageError, match="--lora_rank has no effect"):
        train(adapter_name_or_path=first.output_dir, lora_rank=4)


@pytest.mark.parametrize("kind", ["new", "adapted", "loaded and changed"])
def test_a_model_from_memory_reloads(kind, train, chat_model):
    model = make_model()
    if kind == "adapted":
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    elif kind == "loaded and changed":
        model = load_plain(chat_model)
        model.lm_head.weight.data *= 2
    result = train(model_name_or_path=model, tokenizer=make_tokenizer())
    assert_same(load_plain(result.output_dir), result.model)


@pytest.mark.parametrize("stage", ["kto", "distill"])
def test_kto_and_distillation_save_what_they_trained(stage, train, sft_run, chat_model):
    result = train(stage=stage, **({"dataset": THUMBS} if stage == "kto" else {"teacher_model": sft_run}))
    assert not torch.allclose(logits(result.model), logits(load_plain(chat_model)), atol=1e-2)
    assert_same(load_plain(result.output_dir), result.model)
