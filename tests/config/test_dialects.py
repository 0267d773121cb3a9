"""Settings as axolotl, ms-swift and open-r1 write them."""

from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import llmtune
from llmtune import UsageError
from llmtune.apps.cli.argv import read_arguments
from llmtune.apps.cli.main import main
from llmtune.apps.ui.drafts import read_recipe
from llmtune.stages.settings import parse_settings
from tiny import CHATS, TEMPLATE, read_records, write_records

AXOLOTL = {"base_model": "org/Qwen3-8B", "datasets": [{"path": "a/b", "type": "chat_template"}]}
SWIFT = {"model": "org/Qwen3-8B", "dataset": ["a/b"], "tuner_type": "lora", "max_length": 99}
OPEN_R1 = {"model_name_or_path": "org/Qwen3-8B", "dataset_name": "a/b", "hub_strategy": "every_save"}
OPEN_R1 |= {"torch_dtype": "bfloat16"}
ALPACA = [
    {"instruction": "Translate.", "input": "Bonjour.", "output": "Hello."},
    {"instruction": "Name a bird.", "input": "", "output": "A wren."},
]


def sets(*entries, **keys):
    return (
        AXOLOTL | {"datasets": [{"path": "a/b", "type": "chat_template"} | entry for entry in entries]} | keys
    )


def flags_of(settings):
    config = parse_settings(settings)[1]
    return dict(config) | config.trainer


def saved(settings, folder):
    (file := folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return str(file)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            AXOLOTL | {"adapter": None, "wandb_entity": None, "bf16": "auto", "liger_rope": True},
            {
                "finetuning_type": "full",
                "cutoff_len": 512,
                "num_train_epochs": 1,
                "lr_scheduler_type": "cosine",
                "per_device_train_batch_size": 1,
                "warmup_steps": 0.03,
                "drop_long_records": True,
                "save_strategy": "epoch",
            },
        ),
        (
            AXOLOTL | {"adapter": "qlora", "load_in_4bit": True, "lora_r": 4, "lora_target_linear": True},
            {"quantization_bit": 4, "quantize_experts": False, "lora_rank": 4, "lora_expert_rank": 0},
        ),
        (AXOLOTL | {"max_steps": 9000, "eval_steps": 5}, {"warmup_steps": 100}),
        (sets({"path": "json", "data_files": "x/a.jsonl"}), {"dataset": ["x/a.jsonl"]}),
        (AXOLOTL | {"base_model": "Qwen/Qwen2.5-7B", "chat_template": "qwen_25"}, {"template": "qwen_25"}),
        (
            SWIFT | {"val_dataset": "c/d", "split_dataset_ratio": 0.1, "stopping_strategy": "all_exhausted"},
            {"val_size": 0, "mix_strategy": None, "eval_dataset": {"": "c/d"}},
        ),
        (
            OPEN_R1 | {"use_peft": True, "lora_target_modules": "all-linear", "load_in_4bit": True},
            {"lora_rank": 16, "quantization_bit": 4, "double_quantization": False},
        ),
        (
            AXOLOTL
            | {
                "sample_packing": True,
                "sequence_len": 100,
                "micro_batch_size": 2,
                "gradient_accumulation_steps": 3,
                "context_parallel_size": 2,
            },
            {"per_device_train_batch_tokens": 300, "sequence_parallel_size": 2},
        ),
        (
            AXOLOTL | {"num_epochs": 2, "val_set_size": 0.1, "evals_per_epoch": 4, "saves_per_epoch": 1},
            {"val_size": 0.1, "eval_steps": 0.125, "save_steps": 0.5},
        ),
        (
            AXOLOTL | {"train_on_inputs": True, "warmup_ratio": 0.2, "cosine_min_lr_ratio": 0.1},
            {"train_on_prompt": True, "warmup_steps": 0.2, "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
        ),
        (
            AXOLOTL
            | {"hub_model_id": "me/x", "wandb_project": "p", "fsdp_config": {"fsdp_offload_params": True}},
            {
                "push_to_hub": True,
                "hub_private_repo": True,
                "report_to": ["wandb"],
                "fsdp": True,
                "fsdp_config": {"version": 2, "cpu_offload": True},
            },
        ),
        (
            AXOLOTL | {"chat_template": "qwen3", "tokens": ["<a>"], "special_tokens": {"pad_token": "<pad>"}},
            {"template": "qwen3", "new_special_tokens": ["<a>"]},
        ),
        (
            sets(
                {"name": "en", "split": "train[:5%]"},
                {"field_messages": "conversations"},
                test_datasets=[{"path": "c/d", "type": "chat_template"}],
            ),
            {
                "dataset": ["a/b:en@train[:5%]", "a/b"],
                "eval_dataset": {"": "c/d@test"},
                "messages_column": "conversations",
            },
        ),
        (
            sets(
                {"type": "completion", "field": "body"}, stage="pt", sample_packing=True, micro_batch_size=2
            ),
            {"text_column": "body", "per_device_train_batch_size": 2, "per_device_train_batch_tokens": None},
        ),
        (
            sets(
                {"type": "chat_template.default", "field_chosen": "good"},
                rl="ipo",
                rl_beta=0.3,
                adapter="lora",
                lora_target_linear=True,
                lora_dropout=0.1,
            ),
            {
                "stage": "dpo",
                "pref_loss": "ipo",
                "pref_beta": 0.3,
                "chosen_column": "good",
                "lora_dropout": 0,
            },
        ),
        (AXOLOTL | {"reward_model": True, "num_labels": 1}, {"stage": "rm", "drop_long_records": False}),
        (
            AXOLOTL
            | {
                "rl": "grpo",
                "micro_batch_size": 8,
                "trl": {"num_generations": 4, "beta": 0.01, "reward_funcs": ["mine.score"]},
                "max_completion_length": 9,
            },
            {"per_device_train_batch_size": 2, "grpo_kl_coef": 0.01, "reward_function": ["mine.score"]},
        ),
        (
            SWIFT
            | {"eval_steps": 5, "system": "Be brief.", "deepspeed": "zero2_offload", "num_processes": 2},
            {
                "hub": "modelscope",
                "lora_alpha": 32,
                "lora_dropout": 0.05,
                "learning_rate": 1e-4,
                "weight_decay": 0.1,
                "gradient_accumulation_steps": 8,
                "system_prompt": "Be brief.",
                "deepspeed": "zero2-offload",
            },
        ),
        (
            SWIFT | {"tuner_type": None, "train_type": "full", "rlhf_type": "dpo", "use_hf": True},
            {"finetuning_type": "full", "stage": "dpo", "learning_rate": 1e-5, "hub": "huggingface"},
        ),
        (
            OPEN_R1,
            {"finetuning_type": "full", "train_on_prompt": True, "cutoff_len": 1024, "warmup_steps": 0},
        ),
        (
            OPEN_R1
            | {
                "dataset_prompt_column": "problem",
                "reward_function": "math",
                "max_prompt_length": 64,
                "per_device_train_batch_size": 16,
                "gradient_accumulation_steps": 4,
                "num_generations": 16,
            },
            {
                "stage": "grpo",
                "prompt_column": "problem",
                "max_source_length": 64,
                "grpo_kl_coef": 0.04,
                "per_device_train_batch_size": 4,
            },
        ),
        (SWIFT | {"rlhf_type": "dpo", "adapters": ["a"]}, {"ref_model": "org/Qwen3-8B"}),
        (SWIFT | {"rlhf_type": "dpo", "adapters": ["a"], "ref_adapters": ["a"]}, {"ref_model": None}),
        ({"model": "m", "dataset": "d", "recipe_format": "ms-swift", "max_length": 9}, {"adam_beta2": 0.95}),
        (
            {"base_model": "m", "dataset": "d", "num_epochs": 2},
            {"finetuning_type": "lora", "num_train_epochs": 2},
        ),
    ],
)
def test_a_recipe_gives_the_flags_that_mean_the_same(theirs, ours):
    flags = flags_of(theirs)
    assert {name: flags[name] for name in ours} == ours


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        (
            sets(
                {"type": "chatml.intel", "train_on_eos": "all", "roles": {"user": ["bot"]}},
                rl="simpo",
                qat={"bits": 4},
                chat_template="gemma3",
                special_tokens={"bos_token": "<b>"},
                plugins=["my.Plugin", "x.LigerPlugin"],
                lora_rnak=4,
                sample_packing="often",
                optimizer="muon",
            ),
            [
                "chatml.intel",
                "train_on_eos",
                "bot",
                "--rl",
                "--qat",
                "gemma3",
                "bos_token",
                "my.Plugin",
                "--lora_rnak",
                "--sample_packing",
                "muon",
            ],
        ),
        (sets({}, {"type": "alpaca"}, special_tokens={"eos_token": "<e>"}), ["mix of formats", "eos_token"]),
        (sets({"path": "."}, adapter="lora"), ["without data_files", "without modules"]),
        (AXOLOTL | {"base_model": "Qwen/Qwen3.5-9B", "chat_template": "qwen3"}, ["another family"]),
        (
            SWIFT | {"rlhf_type": "grpo", "reward_funcs": ["format"], "per_device_train_batch_size": 8},
            ["--reward_funcs format", "truncation_strategy"],
        ),
        (SWIFT | {"rlhf_type": "dpo", "adapters": ["a"], "ref_adapters": ["b"]}, ["--ref_adapters"]),
        (OPEN_R1 | {"max_length": None}, ["--max_length null"]),
        (OPEN_R1 | {"reward_function": "math", "max_prompt_length": None}, ["--max_prompt_length null"]),
        (sets({"type": "completion"}), ["Add --stage pt"]),
        (sets({"path": __file__, "split": "train[:9]"}), ["A split"]),
        (
            SWIFT | {"tuner_type": "vera", "model_author": "me", "max_length": None, "dataset": "hf::a/b"},
            ["vera", "--model_author", "--max_length", "hf::a/b"],
        ),
        (
            OPEN_R1 | {"reward_funcs": ["accuracy"], "num_generations": 3, "benchmarks": ["gpqa"]},
            ["accuracy", "multiple of 3", "--benchmarks"],
        ),
    ],
)
def test_all_that_would_train_otherwise_is_refused_in_one_message(settings, names):
    with pytest.raises(UsageError) as caught:
        parse_settings(settings)
    lines = str(caught.value).splitlines()
    assert len(lines) == len(names) and all(any(name in line for line in lines) for name in names), lines


@pytest.mark.parametrize(
    ("key", "flag"),
    [
        *{"lora_rnak": "lora_rank", "lerning_rate": "learning_rate", "cutofflen": "cutoff_len"}.items(),
        *(
            (key, None)
            for key in ("adam_beta3", "rl_coef", "max_epochs", "sample_packing", "ref_model_type", "adapter")
        ),
    ],
)
def test_only_a_misspelling_gets_a_suggestion(key, flag):
    with pytest.raises(UsageError, match=rf"--{key}\. " + (f"Did you mean --{flag}" if flag else "See")):
        parse_settings({"model": "m", "dataset": "d", key: 1})


def test_flags_override_a_recipe_and_leave_its_defaults(tmp_path):
    recipe = saved(AXOLOTL | {"num_epochs": 4, "warmup_steps": 7}, tmp_path)
    flags = flags_of(
        read_arguments([recipe, "--model", "other", "--dataset", "mine", "--num_train_epochs", "2"])
    )
    names = ("model_name_or_path", "dataset", "num_train_epochs", "warmup_steps", "finetuning_type")
    assert [flags[name] for name in names] == ["other", ["mine"], 2, 7, "full"]


@pytest.mark.parametrize(
    ("keys", "flags"),
    [({}, []), ({"recipe_format": "open-r1"}, []), ({"hub_strategy": None}, ["--recipe_format=open-r1"])],
)
def test_only_a_flag_makes_an_open_r1_recipe_replace_its_run(keys, flags, tmp_path):
    words = [saved(OPEN_R1 | keys | {"overwrite_output_dir": True}, tmp_path), *flags]
    assert not flags_of(read_arguments(words))["overwrite_output_dir"]
    assert flags_of(read_arguments([*words, "--overwrite_output_dir"]))["overwrite_output_dir"]


def test_the_web_app_reads_a_recipe_as_the_command_does(tmp_path):
    recipe = saved(AXOLOTL | {"sample_packing": True, "micro_batch_size": 4}, tmp_path)
    assert flags_of(read_recipe(Path(recipe))) == flags_of(read_arguments([recipe]))


def test_field_messages_chooses_among_a_records_chats(chat_model, dump, tmp_path):
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in "AB"]
    rows = write_records(
        tmp_path / "both.jsonl", [{"messages": chats[0], "conversations": chats[1], "response": "C"}]
    )
    entry = {"path": str(rows), "type": "chat_template", "field_messages": "conversations"}
    llmtune.check(base_model=chat_model, datasets=[entry], dump=tmp_path / "dump")
    assert read_records(tmp_path / "dump")[0]["input_ids"] == dump([{"messages": chats[1]}])[0]["input_ids"]


@pytest.mark.parametrize("count", [2, 1])
def test_alpaca_records_get_stanfords_prompt(count, chat_model, tmp_path):
    rows = ALPACA if count == 2 else [{"instruction": "Name a bird.", "output": "A wren."}]
    entry = {"path": str(write_records(tmp_path / "rows.jsonl", rows)), "type": "alpaca"}
    llmtune.check(base_model=chat_model, datasets=[entry], dump=tmp_path / "dump")
    tokenizer, task = (
        AutoTokenizer.from_pretrained(chat_model),
        "Below is an instruction that describes a task",
    )
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\n"
    prompts = [
        f"{task}, paired with an input that provides further context{request}"
        "Translate.\n\n### Input:\nBonjour.",
        f"{task}{request}Name a bird.",
    ]
    for line, prompt, row in zip(read_records(tmp_path / "dump"), prompts[-count:], rows, strict=True):
        completion = row["output"] + tokenizer.eos_token
        assert line["input_ids"] == tokenizer(f"{prompt}\n\n### Response:\n{completion}\n\n").input_ids
        assert tokenizer.decode([label for label in line["labels"] if label != -100]) == completion


def test_a_packed_recipe_trains_its_tokens_a_step_and_its_saved_settings_repeat_it(
    chat_model, dump, tmp_path
):
    length = len(dump(CHATS[:1])[0]["input_ids"])
    long = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "no " * 999}]}
    entry = {
        "path": str(write_records(tmp_path / "twelve.jsonl", [*CHATS[:1] * 12, long])),
        "type": "chat_template",
    }
    recipe = {
        "base_model": str(chat_model),
        "datasets": [entry],
        "chat_template_jinja": TEMPLATE + "{# #}" * 99,
    }
    recipe |= {"sample_packing": True, "sequence_len": 3 * length, "micro_batch_size": 2, "bf16": False}
    run = tmp_path / "run"
    assert main([saved(recipe, tmp_path), "--output_dir", str(run)]) == 0
    again = read_arguments([str(run / "llmtune.yaml"), "--output_dir", str(tmp_path / "again")])
    found = llmtune.check(**again).findings
    assert (again["per_device_train_batch_size"], found["examples"], found["steps"]) == (6, 12, 2)
