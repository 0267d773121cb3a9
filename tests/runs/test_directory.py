import json
import shutil

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from transformers import TrainerCallback

from llmtune import UsageError
from llmtune.apps.cli.main import main
from reference import logits, saved_weights
from tiny import CHATS, chat, write_records


@pytest.mark.report
def test_what_a_run_holds(train):
    result = train(hub_token="hf_secret")
    run = result.output_dir
    assert {path.name for path in run.iterdir()} == {
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        "chat_template.jinja",
        "checkpoint-2",
        "generation_config.json",
        "metrics.jsonl",
        "llmtune.yaml",
        "llmtune_digests.json",
        "report.html",
        "samples.txt",
        "trained_records.npy",
        "tokenizer.json",
        "tokenizer_config.json",
        "train_results.json",
        "trainer_state.json",
    }
    assert json.loads((run / "train_results.json").read_text()) == result.metrics
    assert "assistant\n⟦Blue.<|im_end|>⟧" in (run / "samples.txt").read_text(encoding="utf-8")
    assert yaml.safe_load((run / "llmtune.yaml").read_text())["format_version"] == 3
    assert not [path for path in run.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()]


@pytest.mark.parametrize(
    "flags", [{}, {"finetuning_type": "full", "val_size": 2, "warmup_ratio": 0.5}], ids=str
)
def test_the_saved_settings_run_again_from_elsewhere(flags, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "relative.jsonl", CHATS)
    run = train(dataset="relative.jsonl", **flags).output_dir
    monkeypatch.chdir(run)
    assert main(["llmtune.yaml", "--output_dir", "../again"]) == 0
    torch.testing.assert_close(saved_weights(tmp_path / "again"), saved_weights(run), atol=0, rtol=0)


def test_a_run_is_replaced_only_when_asked_and_keeps_the_users_files(train):
    run = train(num_train_epochs=2).output_dir
    (run / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="holds a run already"):
        train(output_dir=run)
    train(output_dir=run, overwrite_output_dir=True, finetuning_type="full")
    assert (run / "notes.txt").read_text() == "mine"
    assert not (run / "adapter_config.json").exists() and not (run / "checkpoint-4").exists()


def test_an_overwrite_that_fails_early_leaves_the_old_run(train):
    run = train().output_dir
    before = saved_weights(run)
    with pytest.raises(UsageError, match="nonesuch"):
        train(output_dir=run, overwrite_output_dir=True, lora_target="nonesuch")
    torch.testing.assert_close(saved_weights(run), before)


def test_other_peoples_files_and_the_starting_model_are_never_replaced(train, chat_model):
    with pytest.raises(UsageError, match="is not an llmtune run"):
        train(output_dir=chat_model, overwrite_output_dir=True)
    run = train().output_dir
    with pytest.raises(UsageError, match="would replace a model that the run reads"):
        train(model_name_or_path=run / "checkpoint-2", output_dir=run, overwrite_output_dir=True)


def test_a_newer_format_is_refused(train):
    run = train().output_dir
    (run / "llmtune.yaml").write_text("format_version: 99")
    with pytest.raises(UsageError, match=r"format version 99.*Upgrade llmtune"):
        train(model_name_or_path=run)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_cards_example_loads_the_model_with_its_stops(method, train, base_model):
    result = train(model_name_or_path=base_model, template="chatml", finetuning_type=method)
    card = ModelCard.load(result.output_dir / "README.md")
    names = {}
    exec(
        card.text.split("```python")[1].strip("`\n").replace("path/to/this/folder", str(result.output_dir)),
        names,
    )
    torch.testing.assert_close(logits(names["model"]), logits(result.model))
    end = result.tokenizer.convert_tokens_to_ids("<|im_end|>")
    output = names["model"].generate(torch.tensor([[0]]), max_new_tokens=5, sequence_bias=[[[end], 100.0]])
    assert output.tolist() == [[0, end]]


def test_users_text_stays_text(train, tmp_path, capsys):
    data = write_records(tmp_path / "[bold]```<img>.jsonl", [chat("Hi \x1b[2J", "Yes")])
    run = train(dataset=data, output_dir=tmp_path / "a b;c").output_dir
    printed = capsys.readouterr().out
    assert data.name in printed and f"--model_name_or_path '{run}'" in printed
    assert "````text\n" in (run / "README.md").read_text()
    assert "Hi \\x1b[2J" in (run / "samples.txt").read_text(encoding="utf-8")


def test_what_users_made_of_a_checkpoint_outlives_pruning_and_overwriting(train, tmp_path):
    run, archive = tmp_path / "run", tmp_path / "archive"

    class Keep(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                shutil.copytree(run / "checkpoint-1", run / "checkpoint-1-keep")
                (run / "checkpoint-1").rename(archive)
                (run / "checkpoint-1").symlink_to(archive)

    train([Keep()], output_dir=run, max_steps=3, save_steps=1, save_total_limit=1)
    assert {path.name for path in run.glob("checkpoint*")} == {"checkpoint-1-keep", "checkpoint-3"}
    train(output_dir=run, overwrite_output_dir=True)
    assert all(
        (folder / "adapter_model.safetensors").is_file() for folder in (archive, run / "checkpoint-1-keep")
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"eval_strategy": "steps"},
        {"eval_strategy": "epoch", "load_best_model_at_end": True, "save_steps": 10},
    ],
    ids=str,
)
def test_saved_settings_evaluate_as_the_run_did(flags, train, tmp_path):
    run = train(val_size=2, logging_steps=None, **flags).output_dir
    assert main([str(run / "llmtune.yaml"), "--output_dir", str(tmp_path / "again")]) == 0
    first, again = (
        json.loads((folder / "trainer_state.json").read_text())["log_history"]
        for folder in (run, tmp_path / "again")
    )
    assert [log["step"] for log in first if "eval_loss" in log] == [
        log["step"] for log in again if "eval_loss" in log
    ]


@pytest.mark.parametrize("content", [b"", b"not a pickle"])
def test_a_damaged_adapter_in_torchs_format_is_named(content, train, sft_run, tmp_path):
    folder = shutil.copytree(sft_run, tmp_path / "adapter")
    (folder / "adapter_model.safetensors").unlink()
    (folder / "adapter_model.bin").write_bytes(content)
    with pytest.raises(UsageError, match="is damaged"):
        train(model_name_or_path=folder)
