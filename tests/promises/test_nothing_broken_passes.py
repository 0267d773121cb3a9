"""A run or an export that is ruined, changed or has learned nothing says so."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmtune import UsageError
from llmtune.rl.alerts import OF_GRPO, OF_PPO
from llmtune.training.monitor.alerts import Alerts
from mishaps import Crash
from tiny import CHATS, PAIRS, ROOT, read_records, save_model


def change_one_number(file, value=0.5):
    weights = load_file(file)
    weights[max(weights)].view(-1)[3] = value
    save_file(weights, file, {"format": "pt"})


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"save_strategy": "no"},
        {"finetuning_type": "full"},
        {"stage": "rm", "dataset": PAIRS},
        {"learning_rate": 3e37},
    ],
    ids=lambda flags: ",".join(flags),
)
def test_weights_that_the_last_step_ruins_are_not_saved(flags, train, tmp_path):
    with pytest.raises(UsageError, match="not finite after step 1"):
        train(**{"learning_rate": 1e39, "max_steps": 1, "output_dir": tmp_path / "run"} | flags)
    assert not list(tmp_path.glob("run/**/*.safetensors"))
    assert read_records(tmp_path / "run/metrics.jsonl")[-1]["status"] == "failed"


def test_an_export_says_that_it_is_fine_only_if_it_is(train, export, capsys):
    run = train().output_dir
    export(run)
    assert "That is fine" in capsys.readouterr().out
    change_one_number(run / "adapter_model.safetensors", torch.nan)
    with pytest.raises(UsageError, match=r"adapter_model\.safetensors is damaged, or has changed"):
        export(run)
    (run / "llmtune_digests.json").unlink()
    with pytest.raises(UsageError, match="is ruined"):
        export(run)


@pytest.mark.parametrize("trusted_from", [0, 2**30], ids=["large", "small"])
def test_a_base_that_has_changed_is_noticed(trusted_from, train, export, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("llmtune.models.loading.provenance._TRUSTED_FROM", trusted_from)
    run = train(model_name_or_path=(base := save_model(tmp_path / "base"))).output_dir
    (base / "model.safetensors").touch()
    export(run)
    change_one_number(base / "model.safetensors")
    for use in (export, lambda model: train(model_name_or_path=model / "checkpoint-2")):
        with pytest.raises(UsageError, match=r"model\.safetensors is not the file that .* was trained on"):
            use(run)
    export(base, adapter_name_or_path=run)
    assert "is not the file" in caplog.text


def test_a_tokenizer_that_has_changed_is_noticed(ppo, rm_run, sft_run, export, tmp_path, caplog):
    reward, policy = (shutil.copytree(folder, tmp_path / folder.parent.name) for folder in (rm_run, sft_run))
    for run in (reward, policy):
        (file := run / "tokenizer.json").write_text(
            file.read_text(encoding="utf-8").replace('"<s>"', '"<b>"'), encoding="utf-8"
        )
    with pytest.raises(UsageError, match=r"tokenizer\.json has changed since training"):
        ppo(reward_model=reward)
    export(policy)
    assert "tokenizer.json has changed since training" in caplog.text


@pytest.mark.report
def test_groups_that_all_tie_are_not_called_done(train, caplog, capsys):
    flags = {
        "stage": "grpo",
        "max_new_tokens": 2,
        "num_generations": 2,
        "max_steps": 12,
        "dataset": CHATS[:1],
    }
    run = train(
        reward_function=lambda completions: [1] * len(completions), logging_steps=100, **flags
    ).output_dir
    assert "At step 10, frac_reward_zero_std is 1" in caplog.text and "Done" not in capsys.readouterr().out
    assert "teaches nothing" in (run / "report.html").read_text(encoding="utf-8")
    caplog.clear()
    train(reward_function=lambda completions: range(len(completions)), **flags)
    assert "frac_reward_zero_std" not in caplog.text and "Done" in capsys.readouterr().out


HEALTHY = {
    "reward": 1,
    "kl": 5,
    "entropy": 2,
    "completion_length": 20,
    "clip_fraction": 0.1,
    "frac_reward_zero_std": 0.5,
}
HEALTHY |= {
    "clipped_scores": 0,
    "approx_kl": 0.01,
    "early_stop_rate": 0,
    "value_loss": 1,
    "explained_variance": 0.5,
}
ILL = {
    "reward": 0,
    "kl": 30,
    "entropy": 0.1,
    "completion_length": 90,
    "clip_fraction": 0.4,
    "frac_reward_zero_std": 1,
}
ILL |= {
    "clipped_scores": 1,
    "approx_kl": 0.2,
    "early_stop_rate": 0.5,
    "value_loss": 9,
    "explained_variance": -1,
}


@pytest.mark.parametrize("metric", ILL)
def test_each_sign_warns_alone_and_is_in_the_manual(metric):
    lookout = Alerts([*OF_PPO, *OF_GRPO], 100, 1, {})
    for step in range(1, 101):
        lookout.see(step, HEALTHY | {"reward": step} | ({metric: ILL[metric]} if step > 60 else {}))
        assert step > 60 or not lookout.warnings
    assert list(lookout.warnings) == [metric] and not lookout.grave_warning
    assert (
        f"| `{metric}` |" in (ROOT / "docs/rlhf.md").read_text(encoding="utf-8").partition("## Warnings")[2]
    )


@pytest.mark.parametrize(("tied_from", "is_done"), [(0, False), (3, True)])
def test_a_resumed_run_remembers_its_signs(tied_from, is_done, train, tmp_path, capsys):
    def reward(completions, trainer_state):
        return [index * (trainer_state.global_step < tied_from) for index in range(len(completions))]

    flags = {
        "stage": "grpo",
        "max_new_tokens": 1,
        "num_generations": 2,
        "dataset": CHATS[:1],
        "max_steps": 17,
    }
    flags |= {"reward_function": reward, "save_steps": 6 if is_done else 9, "output_dir": tmp_path / "run"}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(10)], **flags)
    train(**flags)
    assert ("Done" in capsys.readouterr().out) == is_done


def test_a_resume_reads_all_of_the_base(train, tmp_path, monkeypatch):
    monkeypatch.setattr("llmtune.core.digests._SAMPLES", 1)  # as few as a large model gets
    flags = {
        "model_name_or_path": save_model(tmp_path / "base"),
        "output_dir": tmp_path / "run",
        "save_steps": 1,
    }
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **flags)
    change_one_number(tmp_path / "base/model.safetensors")
    with pytest.raises(UsageError, match=r"model\.safetensors has changed since"):
        train(**flags)
