import pytest

from llmtune import UsageError
from llmtune.apps.cli.argv import read_arguments
from llmtune.stages.settings import parse_settings


def parse(**settings):
    return parse_settings({"model_name_or_path": "model", "dataset": "data.json", **settings})[1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"lora_r": "4"}, {"lora_rank": 4}),
        ({"block_size": 64}, {"cutoff_len": 64}),
        ({"max_train_samples": 5}, {"max_samples": 5}),
        ({"train_on_inputs": "true"}, {"train_on_prompt": True}),
        ({"checkpoint_dir": "adapter"}, {"adapter_name_or_path": "adapter"}),
        ({"warmup_ratio": "0.1"}, {"warmup_steps": 0.1}),
        ({"warmup_ratio": "0"}, {"warmup_steps": 0}),
        ({"evaluation_strategy": False}, {"eval_strategy": "no"}),
        ({"gradient_checkpointing": True}, {"activation_checkpointing": True}),
        ({"group_by_length": True}, {"train_sampling_strategy": "group_by_length"}),
        ({"save_safetensors": True}, {}),
        ({"learning-rate": "1e-4"}, {"learning_rate": 0.0001}),
    ],
    ids=str,
)
def test_other_spellings_are_translated(old, new):
    assert parse(**old) == parse(**new)
    assert (parse(**old) != parse()) == bool(new)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"lora_rnak": 4}, r"no option --lora_rnak\. Did you mean --lora_rank\?"),
        ({"learing_rate": 1}, "Did you mean --learning_rate"),
        ({"lr_scheduler_type": "cosin"}, "Did you mean cosine"),
        ({"lora_rank": "many"}, "--lora_rank cannot be 'many'"),
        ({"learning_rate": "nan"}, "--learning_rate cannot be 'nan'"),
        ({"per_device_train_batch_size": 0}, "must be positive"),
        ({"lora_r": 4, "lora_rank": 8}, "are one setting"),
        ({"dataset": None}, "--dataset is required"),
        (
            {"finetuning_type": "full", "lora_rank": 4},
            "--lora_rank has no effect with --finetuning_type full",
        ),
        ({"stage": "pt", "template": "chatml"}, "--template has no effect with --stage pt"),
        ({"wandb_tags": "a"}, "no effect without --report_to wandb"),
        ({"label_smoothing_factor": 1}, "--label_smoothing_factor cannot be 1"),
        (
            {"stage": "pt", "train_from_scratch": True, "finetuning_type": "lora"},
            "needs --finetuning_type full",
        ),
    ],
    ids=str,
)
def test_mistakes_are_named(settings, error):
    with pytest.raises(UsageError, match=error):
        parse(**settings)


def test_a_flag_given_twice_is_joined_or_refused():
    words = [
        "--model=m",
        "--dataset",
        "a,b",
        "--dataset",
        "c",
        "--model=m",
        "--report_to=wandb",
        "--report_to=tensorboard",
    ]
    config = parse_settings(read_arguments([*words, "--eval_dataset", "x=d", "--eval-dataset", "y=e"]))[1]
    assert config.dataset == ["a", "b", "c"] and config.eval_dataset == {"x": "d", "y": "e"}
    assert config.trainer["report_to"] == ["wandb", "tensorboard"]
    assert read_arguments(["--reward_weights=0.5"] * 2) == {"reward_weights": ["0.5", "0.5"]}
    for name in ("learning_rate", "system_prompt"):
        with pytest.raises(UsageError, match=f"--{name} is given more than once"):
            read_arguments([f"--{name}=1", f"--{name}=2"])


@pytest.mark.parametrize("text", ["1.10", "007", "no", "12:30", "2024-01-01", "1_000"])
def test_yaml_scalars_mean_what_they_say(text, tmp_path):
    lines = [
        "stage: DPO",
        "finetuning_type: LoRA",
        "model: m",
        "num_train_epochs: 010",
        "save_strategy: Epoch",
    ]
    lines += [f"default_system: {text}", f"run_name: {text}", f"dataset: [{text}]"]
    (tmp_path / "a.yaml").write_text("\n".join(lines))
    config = parse_settings(read_arguments([str(tmp_path / "a.yaml")]))[1]
    assert (config.stage, config.finetuning_type, config.trainer["num_train_epochs"]) == ("dpo", "lora", 10)
    assert [config.system_prompt, config.trainer["run_name"], *config.dataset] == [text] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"a": %s}' % ("[" * 10**5)),
        ("a.yaml", "a: " + "[" * 2000 + "]" * 2000),
        ("a.yaml", "a: " + "[" * 150 + "]" * 150),
        ("a.yaml", "a: &a [*a]"),
        ("a.yaml", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 50}]\n" for n in range(9))),
    ],
    ids=["json", "yaml", "parses", "cycle", "aliases"],
)
def test_a_deep_or_vast_config_is_refused(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=f"{name} .* which is the limit"):
        read_arguments([str(tmp_path / name)])


@pytest.mark.parametrize("name", ["chat_template_kwargs", "lr_scheduler_kwargs"])
def test_deep_json_in_a_flag_is_refused(name):
    with pytest.raises(UsageError, match="more than 100 deep"):
        parse_settings({"model": "m", "dataset": "d", name: '{"a": %s}' % ("[" * 10**5)})
