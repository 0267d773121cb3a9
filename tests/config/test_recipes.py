"""Recipes as LLaMA-Factory and trl write them."""

import logging
import os
from pathlib import Path

import pytest
import torch
import trl
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from peft import OFTConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import llmtune
from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.stages.settings import parse_settings
from llmtune.training.launch import launching
from reference import assert_same, load_plain, saved_weights
from tiny import CHATS, PAIRS, read_records, save_model

TRL = Path(trl.__file__).parent
BARE = {"model_name_or_path": "model", "dataset": "data.jsonl"}
PLAIN_STEPS = {
    "dataset": CHATS[:2],
    "max_steps": 3,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "warmup_steps": 0,
}


def thinker(folder, name):
    return save_model(folder, template=(TRL / "chat_templates" / f"{name}.jinja").read_text())


def test_every_refused_key_is_listed_at_once_with_its_remedy():
    keys = {
        "use_kt": True,
        "lora_rnak": 4,
        "top_k": 5,
        "optim": "lomo",
        "pref_beta": 0.2,
        "ppo_epochs": 1,
        "fp8": False,
    }
    with pytest.raises(UsageError) as caught:
        parse_settings(BARE | keys)
    lines = str(caught.value).splitlines()
    assert [sum(f"--{key}" in line for line in lines) for key in keys] == [1, 1, 1, 1, 1, 1, 0]
    assert "KTransformers" in str(caught.value) and "Did you mean --lora_rank?" in str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"neat_packing": False, "loraplus_lr_ratio": None, "use_galore": False, "galore_rank": 16}, {}),
        ({"disable_gradient_checkpointing": False, "use_unsloth": False, "pissa_init": False}, {}),
        ({"disable_gradient_checkpointing": True}, {"activation_checkpointing": False}),
        ({"pissa_init": True, "pissa_iter": -1}, {"lora_config": {"init_lora_weights": "pissa"}}),
        ({"pissa_init": "true"}, {"lora_config": {"init_lora_weights": "pissa_niter_16"}}),
        ({"use_peft": False, "dtype": "bfloat16"}, {"finetuning_type": "full"}),
        (
            {"attn_implementation": "eager", "completion_only_loss": False},
            {"flash_attn": "disabled", "train_on_prompt": True},
        ),
        (
            {"stage": "dpo", "beta": 0.3, "loss_type": ["ipo"]},
            {"stage": "dpo", "pref_beta": 0.3, "pref_loss": "ipo"},
        ),
        (
            {"stage": "grpo", "beta": 0.3, "loss_type": "grpo"},
            {"stage": "grpo", "grpo_kl_coef": 0.3, "grpo_loss": "grpo"},
        ),
        ({"loss_type": "dft"}, {"use_dft_loss": True}),
        (
            {
                "dataset_name": "a/b",
                "dataset_config": "en",
                "dataset_train_split": "big",
                "eval_strategy": "epoch",
            },
            {"dataset": "a/b:en@big", "eval_dataset": "a/b:en@test", "eval_strategy": "epoch"},
        ),
        ({"datasets": [{"path": "a/b"}, {"path": "c/d", "split": "x"}]}, {"dataset": "a/b,c/d@x"}),
    ],
    ids=lambda flags: ",".join(flags),
)
def test_other_tools_keys_give_the_settings_that_they_stand_for(theirs, ours):
    base = {"model_name_or_path": "model"} if "dataset" in ours else BARE
    assert parse_settings(base | theirs) == parse_settings(base | ours)


def test_a_key_that_contradicts_its_flag_is_refused():
    with pytest.raises(UsageError, match="--use_peft and --finetuning_type are one setting"):
        parse_settings(BARE | {"use_peft": True, "finetuning_type": "full"})


@pytest.mark.parametrize("name", ["qwen3", "deepseekr1", "openchat-3.6", "llama4"])
def test_a_familys_name_means_the_models_own_template(name, dump, train, base_model):
    assert dump(CHATS[:2], template=name) == dump(CHATS[:2])
    with pytest.raises(UsageError, match="stands for a model's own template, and this model has none"):
        train(model_name_or_path=base_model, template=name)


def test_nothink_sets_the_switch_where_there_is_one(dump, train, tmp_path):
    model = thinker(tmp_path / "hybrid", "qwen3")
    run = train(model_name_or_path=model, template="qwen3_nothink", max_steps=1).output_dir
    request = {"conversation": CHATS[0]["messages"][:1], "add_generation_prompt": True, "tokenize": False}
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(**request, enable_thinking=False)
    assert AutoTokenizer.from_pretrained(run).apply_chat_template(**request) == expected
    assert (
        dump(CHATS[:1], template="qwen3_nothink") == dump(CHATS[:1], enable_thinking=True) == dump(CHATS[:1])
    )
    with pytest.raises(UsageError, match="cannot be told not to think"):
        train(model_name_or_path=thinker(tmp_path / "always", "gptoss"), enable_thinking=False)


def test_a_built_in_template_that_differs_from_the_models_is_shown(tmp_path, caplog):
    model = thinker(tmp_path, "qwen2_5")
    with caplog.at_level(logging.WARNING):
        llmtune.check(model=model, dataset=CHATS[:1], template="qwen")
    assert (
        "You are Qwen, created by" in caplog.text and "system\\nYou are a helpful assistant." in caplog.text
    )


def test_one_tools_recipes_train_continue_predict_and_export(chat_model, chats, tmp_path):
    def run(command, **keys):
        shared = {
            "model_name_or_path": str(chat_model),
            "template": "qwen3_nothink",
            "finetuning_type": "lora",
        }
        (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(shared | keys))
        return main([command, str(file), *["--bf16=false"] * (command != "export")])

    training = {
        "stage": "sft",
        "do_train": True,
        "dataset": str(chats),
        "max_steps": 2,
        "logging_dir": "logs",
    }
    training |= {"lora_rank": 4, "lora_target": "all", "neat_packing": True}
    first, second = (str(tmp_path / name) for name in ("first", "second"))
    assert run("train", **training, output_dir=first) == 0
    assert run("train", **training, output_dir=second, adapter_name_or_path=first) == 0
    for changed in ({"lora_rank": 8}, {"lora_target": "q_proj"}):
        assert (
            run("train", **training | changed, output_dir=str(tmp_path / "no"), adapter_name_or_path=first)
            == 2
        )

    predicting = {
        "stage": "sft",
        "do_predict": True,
        "predict_with_generate": True,
        "eval_dataset": str(chats),
    }
    predicting |= {"adapter_name_or_path": second, "output_dir": str(tmp_path / "said"), "max_new_tokens": 2}
    assert (run("train", **predicting), run("predict", **predicting)) == (2, 0)
    assert len(read_records(tmp_path / "said" / "generated_predictions.jsonl")) == len(CHATS)
    assert run("export", adapter_name_or_path=second, export_dir=str(tmp_path / "merged")) == 0
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), load_plain(Path(second)))


def test_an_export_takes_the_template_that_an_adapter_was_trained_with(base_model, export):
    folder = export(base_model, template="chatml")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    assert "<|im_start|>user" in tokenizer.apply_chat_template(CHATS[0]["messages"], tokenize=False)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id


def plain_loop(model, optimizer, lines):
    for _ in range(PLAIN_STEPS["max_steps"]):
        ids, labels = ([torch.tensor([line[key]]) for line in lines] for key in ("input_ids", "labels"))
        count = sum((row != -100).sum() for row in labels)
        sum(
            model(x, labels=y, num_items_in_batch=count).loss for x, y in zip(ids, labels, strict=True)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_loraplus_is_pefts(train, dump):
    start = train(max_steps=1, learning_rate=0).output_dir
    result = train(**PLAIN_STEPS, learning_rate=1e-3, loraplus_lr_ratio=16, adam_epsilon=1e-4)
    model = load_plain(start)
    model.set_requires_grad("default", True)
    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=16, eps=1e-4)
    assert_same(load_plain(result.output_dir), plain_loop(model, optimizer, dump(CHATS[:2])), atol=1e-3)


def test_oft_is_pefts_and_resumes_continues_and_exports(train, dump, chat_model, export):
    flags = PLAIN_STEPS | {
        "finetuning_type": "oft",
        "oft_block_size": 8,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
    }
    run = train(**flags, save_steps=1, save_total_limit=9).output_dir
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(chat_model),
        OFTConfig(oft_block_size=8, target_modules="all-linear"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0)
    assert_same(load_plain(run), plain_loop(model, optimizer, dump(CHATS[:2])), atol=1e-3)
    resumed = train(**flags, resume_from_checkpoint=str(run / "checkpoint-1")).output_dir
    torch.testing.assert_close(saved_weights(resumed), saved_weights(run), atol=0, rtol=0)
    further = train(
        stage="dpo",
        dataset=PAIRS,
        model_name_or_path=run,
        finetuning_type="oft",
        learning_rate=0,
        max_steps=1,
    )
    assert_same(load_plain(further.output_dir), load_plain(run))
    assert_same(AutoModelForCausalLM.from_pretrained(export(run)), load_plain(run), atol=1e-3)


@pytest.mark.parametrize(("kind", "further"), [("galore", ""), ("apollo", ",proj=svd")])
def test_low_rank_optimizers_are_transformers_and_resume(kind, further, train, dump, chat_model, tmp_path):
    flags = PLAIN_STEPS | {
        "finetuning_type": "full",
        f"use_{kind}": True,
        f"{kind}_rank": 4,
        f"{kind}_scale": 2,
    }
    flags |= {f"{kind}_layerwise": True, "learning_rate": 1e-3, "adam_epsilon": 1e-4} | (
        {"apollo_proj": "svd"} if further else {}
    )
    run = train(**flags, save_steps=1, save_total_limit=9).output_dir
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    recipe = {
        "optim_args": f"rank=4,scale=2{further}",
        "optim_target_modules": ["attn", "mlp"],
        "adam_epsilon": 1e-4,
    }
    args = TrainingArguments(tmp_path, optim=f"{kind}_adamw", learning_rate=1e-3, use_cpu=True, **recipe)
    optimizer, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    assert_same(load_plain(run), plain_loop(model, optimizer(**options), dump(CHATS[:2])), atol=2e-3)
    resumed = train(**flags, resume_from_checkpoint=str(run / "checkpoint-1")).output_dir
    torch.testing.assert_close(saved_weights(resumed), saved_weights(run), atol=0, rtol=0)


def test_dft_weights_each_token_by_its_probability_as_a_constant(train, dump, chat_model):
    (line,) = dump(CHATS[:1])
    flags = {"dataset": CHATS[:1], "finetuning_type": "full", "max_steps": 1, "logging_steps": 1}
    log, model = (
        train(**flags, use_dft_loss=True).history[0],
        AutoModelForCausalLM.from_pretrained(chat_model),
    )
    logits, labels = model(torch.tensor([line["input_ids"]])).logits[0, :-1], torch.tensor(line["labels"][1:])
    nll = torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]
    (loss := (nll * (-nll).exp().detach()).mean()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    expected = [loss.item(), nll.mean().item(), norm.item()]
    assert [log[name] for name in ("loss", "sft_loss", "grad_norm")] == pytest.approx(expected, rel=1e-3)


def test_llama_pro_trains_every_so_many_layers(train, tmp_path):
    model = save_model(tmp_path / "deep", num_hidden_layers=4)
    run = train(
        model_name_or_path=model, finetuning_type="freeze", use_llama_pro=True, max_steps=2
    ).output_dir
    before, after = saved_weights(model), saved_weights(run)
    assert {name.split(".")[3] for name in after if not after[name].equal(before[name])} == {"1", "3"}


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_trls_fsdp_files_run_as_fsdp2(name, settings, monkeypatch):
    words = [
        "--config_file",
        str(TRL / "accelerate_configs" / f"{name}.yaml"),
        "--fsdp_offload_params=true",
        "x.py",
    ]
    arguments = _validate_launch_command(launch_command_parser().parse_args(words))[0]
    for variable, value in prepare_multi_gpu_env(arguments).items():
        if variable.startswith(("FSDP", "ACCELERATE")):
            monkeypatch.setenv(variable, value)
    with launching(*parse_settings(settings(bf16=True)), dry=True) as launch:
        assert launch.sharding == "FSDP" and launch.flags["fsdp_config"] == {"cpu_offload": True}
        assert "FSDP_CPU_RAM_EFFICIENT_LOADING" not in os.environ


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"galore_rank": 4}, "--galore_rank has no effect without --use_galore"),
        ({"apollo_scale": 1, "use_apollo": False}, "--apollo_scale has no effect without --use_apollo"),
        ({"pissa_iter": 4}, "--pissa_iter has no effect without --pissa_init"),
        ({"attn_implementation": "flash_atention_2"}, "Did you mean flash_attention_2"),
    ],
    ids=str,
)
def test_a_key_that_would_be_ignored_is_refused(flags, message, settings):
    with pytest.raises(UsageError, match=message):
        parse_settings(settings(**flags))


def test_simpo_takes_trls_beta(settings):
    assert parse_settings(settings(stage="simpo", beta=2))[1].pref_beta == 2
