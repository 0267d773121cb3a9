import json
import runpy
import sys

import pytest
import yaml

from legacy import save_chatglm
from llmtune.apps.cli.main import main
from reference import saved_weights
from tiny import ROOT, read_records

pytestmark = pytest.mark.slow

STAGES = ["pt", "sft", "rm", "dpo", "kto", "ppo", "grpo", "distill"]


def test_every_example_runs_on_a_tiny_model_and_they_chain(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_chatglm(tmp_path / "chatglm3", version=3)
    examples = {path: yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("examples/*.yaml"))}
    assert {settings["stage"] for settings in examples.values()} == set(STAGES)
    for path, settings in sorted(examples.items(), key=lambda item: STAGES.index(item[1]["stage"])):
        is_chained = settings["model_name_or_path"].startswith("runs/")
        tiny = f"--model_name_or_path={tmp_path / 'chatglm3' if 'chatglm' in path.name else chat_model}"
        if "num_processes" in settings:  # a launch is slow, and the engines have their own tests
            assert main(["check", str(path), tiny]) == 0
            continue
        assert main([str(path), "--max_steps=2", *[tiny] * (not is_chained)]) == 0
        assert saved_weights(tmp_path / settings["output_dir"])


def test_the_rlhf_recipe_chains_on_a_tiny_model_with_another_judge(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = ROOT / "examples/rlhf"
    pairs = [{"prompt": f"What is {number}?", "response_0": "A number."} for number in range(440)]
    (tmp_path / "hh.json").write_text(json.dumps(pairs))
    (tmp_path / "judge.py").write_text(
        "def score(completion_ids):\n    return list(map(sum, completion_ids))\n"
    )
    monkeypatch.setattr(sys, "argv", ["prepare.py", "hh.json"])
    runpy.run_path(str(recipe / "prepare.py"), run_name="__main__")
    prompts = {
        path.stem: {record["prompt"] for record in read_records(path)}
        for path in tmp_path.glob("runs/rlhf/data/*")
    }
    assert not prompts["test_questions"] & (prompts["questions"] | prompts["chats"])
    assert not prompts["test_chats"] & prompts["chats"]

    # The model must learn to end its replies, because only finished ones make a pair.
    learning = ["--finetuning_type=full", "--learning_rate=1e-2", "--max_steps=20"]
    assert main([str(recipe / "sft.yaml"), f"--model_name_or_path={chat_model}", *learning]) == 0
    assert (
        main(["predict", str(recipe / "pairs.yaml"), "--reward_function=judge.py:score", "--temperature=2"])
        == 0
    )
    for stage in ("rm", "ppo", "dpo", "grpo"):
        assert main([str(recipe / f"{stage}.yaml"), "--max_steps=1", "--val_size=2"]) == 0
        assert saved_weights(tmp_path / "runs/rlhf" / stage)
