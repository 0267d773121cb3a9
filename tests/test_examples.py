import pytest

from llmtune.cli.main import main
from reference import saved_weights
from tiny import ROOT


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_an_example_runs_on_a_tiny_model(example, chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    flags = [f"--model_name_or_path={chat_model}", f"--output_dir={tmp_path / 'run'}", "--max_steps=2"]
    assert main([str(example), *flags]) == 0
    assert saved_weights(tmp_path / "run")
