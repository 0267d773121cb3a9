import shlex
import subprocess
from pathlib import Path

import pytest

import llmtune
from llmtune.apps.cli.argv import read_arguments
from llmtune.apps.ui.messages import blame, reword
from llmtune.apps.ui.probes import unreadable
from llmtune.apps.ui.review import review
from llmtune.apps.ui.settings import (
    as_command,
    as_yaml,
    from_text,
    options_of,
    training_options,
    without_defaults,
)
from llmtune.core.config.yaml_files import read_settings
from llmtune.stages.options import GROUPS
from llmtune.stages.settings import parse_settings

TYPED = {
    "model_name_or_path": "1.10",
    "dataset": "my data; $(touch x).jsonl,second.csv",
    "eval_dataset": "a=one.jsonl,b=two.jsonl",
    "system_prompt": "--be 'brief'\n  and kind: #1",
    "prompt_column": "007",
    "learning_rate": "1e-5",
    "lora_target": "q_proj,v_proj",
    "use_dora": "true",
    "chat_template_kwargs": '{"enable_thinking": false}',
}


def test_a_shell_and_the_yaml_both_give_what_was_typed(tmp_path):
    settings = {name: from_text(text, name) for name, text in TYPED.items()}
    script = "llmtune() { printf '%s\\0' \"$@\"; }\n" + as_command("train", settings)
    words = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).split("\0")[:-1]
    (file := tmp_path / "form.yaml").write_text(as_yaml(settings))
    assert (
        parse_settings(read_arguments(words))
        == parse_settings(TYPED)
        == parse_settings(read_arguments([str(file)]))
    )
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("text", ["true", "false", "null", "NaN"])
@pytest.mark.parametrize("name", ["learning_rate", "lora_rank", "cutoff_len"])
def test_a_word_that_json_knows_is_no_number(name, text):
    with pytest.raises(llmtune.UsageError, match=f"--{name} cannot be"):
        parse_settings({"model": "a", "dataset": "b", name: from_text(text, name)})


def test_several_processes_or_an_engine_get_a_launcher():
    words = shlex.split(as_command("train", {"stage": "sft"}, 4).replace("\\\n", ""))
    assert words == ["llmtune", "--stage", "sft", "--num_processes", "4"]
    assert as_command("train", {"deepspeed": "zero2"}).endswith("--num_processes 1")


def test_a_clone_of_a_saved_run_has_only_what_was_chosen_and_trains_the_same(train, tmp_path):
    first = train(lora_rank=4, max_steps=2)
    clone = without_defaults(read_settings(first.output_dir / "llmtune.yaml"))
    assert clone["lora_rank"] == 4 and not {"output_dir", "use_dora", "packing"} & clone.keys()
    assert (
        llmtune.train(**clone, output_dir=tmp_path / "clone").metrics["train_loss"]
        == first.metrics["train_loss"]
    )


def test_options_come_from_the_declarations():
    options = options_of(*GROUPS)
    assert options["quantization_bit"].choices == ("0", "4", "8") and options["lora_rank"].default == "8"
    assert options["packing"].choices == ("true", "false") and all(option.help for option in options.values())
    of_dpo = training_options("dpo", "full")
    assert "pref_beta" in of_dpo and not {"lora_rank", "ppo_clip", "hub_token"} & of_dpo.keys()


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        ({"learning_rate": "fast", "lora_rank": 0}, {"learning_rate", "lora_rank"}),
        ({"dataset": "absent.jsonl"}, {"dataset"}),
        ({"model_name_or_path": "./absent"}, {"model_name_or_path"}),
        ({"pref_beta": 0.2}, {"pref_beta"}),
        ({"stage": "grpo"}, {"reward_model"}),
        ({"lora_rnak": 2}, {"lora_rnak"}),
    ],
)
def test_a_real_error_goes_to_the_fields_that_it_is_about(changes, fields, settings):
    run_settings = settings(**changes)
    with pytest.raises(llmtune.UsageError) as caught:
        llmtune.check(**run_settings)
    assert (
        blame(str(caught.value), {*run_settings, "lora_rank", "reward_model"}, run_settings).keys() == fields
    )


def reviewed(settings, deliberate=()):
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    *_, result = review(settings, lambda remaining: llmtune.check(**remaining), unreadable, deliberate)
    return result, {name for error in result.errors for name in blame(error, settings, settings)}


@pytest.mark.parametrize(
    "wrong",
    [
        {"learning_rate": "fast", "model_name_or_path": "./absent", "dataset": "absent.jsonl"},
        {"lora_rank": 0, "val_size": 1.5, "template": "absent", "eval_dataset": "a=absent.jsonl"},
        {"stage": "grpo", "num_generations": 1, "reward_function": "absent.py:f", "reward_model": "./absent"},
    ],
)
def test_a_review_finds_the_mistakes_that_the_first_one_hides(wrong, settings):
    result, blamed = reviewed(settings(**wrong))
    assert blamed == wrong.keys() - {"stage"} and result.findings is None


def test_settings_of_another_stage_method_or_data_set_are_left_out_unless_just_typed(settings):
    old = {"reward_function": "math", "answer_pattern": "=(.*)", "max_new_tokens": 9, "lora_rank": 4}
    old |= {"context_column": "ticket"}
    result, _ = reviewed(settings(finetuning_type="full", **old))
    assert {*result.left_out} == old.keys() and result.findings.examples
    assert reviewed(settings(finetuning_type="full", **old), ["lora_rank"])[1] == {"lora_rank"}


def test_a_message_names_fields_and_says_a_thing_once():
    records = "".join(
        f"\n  a.csv, line {number}: it is '--raw'.\nSet --raw or --other." for number in range(20)
    )
    assert reword(f"All are bad:{records}", {"raw": "Raw text"}.get) == (
        "All are bad:\n  a.csv, line 0: it is '--raw'.\nSet “Raw text” or --other."
    )
