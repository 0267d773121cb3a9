import math
import signal
from contextlib import suppress

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

import llmtune
from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.runs.report import charts
from mishaps import AtStep, Crash
from reference import blank_charts, curve, saved_weights
from sweeps import sweep
from tiny import CHATS, PAIRS, THUMBS, chat, read_records, save_model


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory):
    """The held-out loss falls at first, and rises as the model learns the other chats."""
    return {
        "model_name_or_path": save_model(tmp_path_factory.mktemp("model"), initializer_range=0.02),
        "eval_dataset": [chat("Name a colour.", "QZXJ" * 10)],
        "max_steps": 30,
        "warmup_steps": 0,
        "eval_steps": 1,
    }


@pytest.mark.report
def test_it_stops_where_transformers_callback_does_and_keeps_the_best(
    overfitting, train, caplog, capsys, monkeypatch
):
    monkeypatch.setattr(charts, "as_svg", blank_charts)  # which each of its many checkpoints would draw
    peer = train([EarlyStoppingCallback(3)], load_best_model_at_end=True, **overfitting)
    # No scheduled checkpoint falls on the best step, which is saved all the same.
    result = train(early_stopping_steps=3, save_strategy="epoch", save_total_limit=1, **overfitting)
    losses, run = curve(result.history, "eval_loss"), result.output_dir
    assert 4 < result.steps == peer.steps < 30 and result.metrics["eval_loss"] == min(losses) == losses[-4]
    torch.testing.assert_close(saved_weights(run), saved_weights(peer.output_dir))

    reason = "eval_loss has not improved in 3 evaluations"
    ending = f"step {result.steps} of 30: {reason}. The saved weights are those of step {result.steps - 3},"
    assert ending in caplog.text
    assert all(ending in (run / page).read_text() for page in ("README.md", "report.html"))
    assert read_records(run / "metrics.jsonl")[-1]["stop_reason"] == reason
    assert not result.cancelled and main(["runs", str(run)]) == 0
    assert f"finished at {result.steps}/30" in capsys.readouterr().out
    with pytest.raises(UsageError, match="which is finished"):
        train(output_dir=run, early_stopping_steps=3, **overfitting)


def test_a_best_step_between_two_scheduled_checkpoints_is_kept(overfitting, train):
    result = train(load_best_model_at_end=True, save_steps=100, **overfitting | {"max_steps": 12})
    losses = curve(result.history, "eval_loss")
    assert result.metrics["eval_loss"] == min(losses) < losses[-1]


class CrashAtEnd(TrainerCallback):
    def on_train_end(self, *_, **__):
        raise ConnectionAbortedError


def test_patience_survives_a_resume(overfitting, train, tmp_path):
    flags = overfitting | {"early_stopping_steps": 4}
    unbroken = train(**flags)
    flags["output_dir"], steps = tmp_path / "broken", unbroken.steps
    for mishap in (
        AtStep(steps - 3, lambda: signal.raise_signal(signal.SIGTERM)),
        Crash(steps),
        CrashAtEnd(),
    ):
        with suppress(ConnectionAbortedError, SystemExit):
            train([mishap], **flags)
        assert llmtune.list_runs(flags["output_dir"])[0].status != "finished"
    resumed = train(**flags)
    assert curve(resumed.history, "eval_loss") == curve(unbroken.history, "eval_loss")
    torch.testing.assert_close(saved_weights(resumed.output_dir), saved_weights(unbroken.output_dir))


def length(completions):
    return [len(str(completion)) for completion in completions]


SAMPLING = {"reward_function": length, "max_new_tokens": 4, "per_device_train_batch_size": 2}
STAGES = {
    "pt": ({"dataset": [{"text": str(row)} for row in CHATS], "cutoff_len": 64}, "eval_loss", min),
    "sft": ({"metric_for_best_model": "token_accuracy"}, "eval_token_accuracy", max),
    "rm": ({"dataset": PAIRS}, "eval_loss", min),
    "dpo": ({"dataset": PAIRS, "metric_for_best_model": "accuracy"}, "eval_accuracy", max),
    "kto": ({"dataset": THUMBS}, "eval_loss", min),
    "ppo": (SAMPLING, "eval_reward", max),
    "grpo": (SAMPLING | {"num_generations": 2}, "eval_reward", max),
    "distill": ({}, "eval_loss", min),
}


@pytest.mark.parametrize("stage", sweep(STAGES, quick=["dpo", "grpo"]))
def test_every_stage_stops_by_its_metric(stage, train, sft_run):
    flags, metric, best = STAGES[stage]
    flags = flags | ({"teacher_model": sft_run} if stage == "distill" else {})
    schedule = {"val_size": 3, "max_steps": 60, "eval_steps": 1, "warmup_steps": 0, "learning_rate": 0.03}
    result = train(stage=stage, early_stopping_steps=2, **schedule, **flags)
    values = curve(result.history, metric)
    assert result.steps == values.index(best(values)) + 3 < 60 and result.metrics[metric] == best(values)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({}, "--early_stopping_steps needs data to evaluate on"),
        ({"val_size": 2, "eval_strategy": "no"}, "--early_stopping_steps cannot go with --eval_strategy no"),
        ({"val_size": 2, "save_strategy": "no"}, "--early_stopping_steps cannot go with --save_strategy no"),
    ],
)
def test_early_stopping_that_cannot_work_is_refused(flags, error, train):
    with pytest.raises(UsageError, match=error):
        train(early_stopping_steps=2, **flags)


def test_a_single_epoch_is_evaluated_often_enough_to_stop(overfitting, train, capsys):
    flags = {name: overfitting[name] for name in ("model_name_or_path", "eval_dataset")}
    result = train(early_stopping_steps=1, dataset=CHATS * 5, per_device_train_batch_size=1, **flags)
    evaluated = [entry["step"] for entry in result.history if "eval_loss" in entry]
    interval = math.ceil(len(CHATS) * 5 / 20)
    assert evaluated == list(range(interval, result.steps + 1, interval)) and result.steps < len(CHATS) * 5
    assert f"without a better eval_loss, with one every {interval} steps" in capsys.readouterr().out


def test_a_run_that_cannot_run_out_of_patience_says_so(train, caplog):
    train(early_stopping_steps=2, val_size=2, num_train_epochs=3, eval_strategy="epoch")
    assert "only 3 evaluations, too few for --early_stopping_steps 2" in caplog.text
    assert "The run ended at" not in caplog.text
