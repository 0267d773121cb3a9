import pytest
import yaml

from legacy import save_chatglm
from llmtune.apps.cli.main import main
from reference import saved_weights
from tiny import ROOT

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
