"""Promise 4: a run that is stopped and resumed ends on the weights of an unbroken one."""

import json
import random
import signal

import pytest
import torch

from llmtune import Callback, Cancel
from mishaps import AtStep, Crash
from processes import run_jobs, seen_by_worker
from reference import curve, saved_weights
from tiny import CHATS, PAIRS, read_records

THREE_EPOCHS = {"num_train_epochs": 3, "per_device_train_batch_size": 3}
TEXT = [{"text": message["content"]} for row in CHATS for message in row["messages"]]


def first_id(completion_ids):
    return [ids[0] for ids in completion_ids]


class CancelAtStep4(Callback):
    def on_log(self, logs):
        if logs["step"] == 4:
            raise Cancel


def assert_same_run(resumed, unbroken):
    assert curve(resumed.history) == curve(unbroken.history)
    torch.testing.assert_close(
        saved_weights(resumed.output_dir), saved_weights(unbroken.output_dir), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"finetuning_type": "full"},
        {"lora_dropout": 0.3},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "max_samples": 5},
        {"stage": "pt", "dataset": TEXT, "cutoff_len": 32},
        {"stage": "rm", "dataset": PAIRS},
        {"stage": "dpo", "dataset": PAIRS, "pref_ftx": 0.1},
        {
            "stage": "grpo",
            "reward_function": first_id,
            "max_new_tokens": 3,
            "grpo_epochs": 3,
            "grpo_kl_coef": 0.1,
            "max_steps": 7,
            "logging_steps": 1,
        },
        "on an adapter",
    ],
    ids=lambda flags: ",".join(flags) if isinstance(flags, dict) else flags,
)
def test_after_a_crash_inside_the_second_epoch(flags, train, tmp_path):
    if flags == "on an adapter":
        flags = {"model_name_or_path": train().output_dir}
    flags = THREE_EPOCHS | {"save_steps": 2} | flags
    with pytest.raises(ConnectionAbortedError):
        train([Crash()], output_dir=tmp_path / "broken", **flags)
    resumed = train(output_dir=tmp_path / "broken", **flags)
    assert_same_run(resumed, train(**flags))


@pytest.mark.parametrize(
    "flags",
    [
        {"save_steps": 4},
        {"save_steps": 3, "critic": "separate"},
        {"save_steps": 3, "ppo_buffer_size": 3, "ppo_epochs": 1, "ppo_max_drift": 1e-4},
        {
            "save_steps": 5,
            "finetuning_type": "full",
            "reward_function": lambda completions: list(map(len, completions)),
        },
    ],
    ids=["between rollouts", "inside a rollout", "with early stops", "with running statistics"],
)
def test_ppo_keeps_its_policy_critic_kl_coefficient_and_samples(flags, ppo, tmp_path):
    flags = {"ppo_target": 1.0, "num_train_epochs": 2, **flags}
    with pytest.raises(ConnectionAbortedError):
        ppo([Crash(step=6)], output_dir=tmp_path / "broken", **flags)
    resumed, unbroken = (
        ppo(output_dir=tmp_path / "broken", **flags),
        ppo(**flags),
    )
    assert_same_run(resumed, unbroken)
    assert len(set(curve(unbroken.history, "kl_coef"))) > 2
    assert curve(resumed.history, "kl_coef") == curve(unbroken.history, "kl_coef")
    assert read_records(resumed.output_dir / "rollouts.jsonl") == read_records(
        unbroken.output_dir / "rollouts.jsonl"
    )


def test_after_a_cancel(train):
    cancelled = train([CancelAtStep4()], **THREE_EPOCHS)
    assert (cancelled.cancelled, cancelled.steps) == (True, 4)
    resumed = train(output_dir=cancelled.output_dir, **THREE_EPOCHS)
    assert_same_run(resumed, train(**THREE_EPOCHS))


def test_after_a_sigkill_inside_the_second_epoch_and_another_during_a_save(settings, rm_run, tmp_path):
    stages = {
        "pt": {"dataset": TEXT, "cutoff_len": 32, "finetuning_type": "full"},
        "sft": {"lora_dropout": 0.3},
        "rm": {"dataset": PAIRS},
        "ppo": {
            "reward_model": rm_run,
            "max_new_tokens": 6,
            "ppo_epochs": 1,
            "ppo_target": 1,
            "critic": "separate",
        },
    }
    shared = THREE_EPOCHS | {
        "save_steps": 2,
        "save_total_limit": 1,
        "logging_steps": 1,
        "cache_dir": tmp_path,
    }
    runs = [[settings(stage=stage, **shared, **flags) for _ in range(2)] for stage, flags in stages.items()]
    mishaps = ({"kill_at": 5}, {"kill_saving": 6}, {})
    # The worker has one thread, and so must what it is compared with.
    jobs = [broken | {"mishaps": mishap} for broken, _ in runs for mishap in mishaps]
    done = run_jobs(jobs + [unbroken for _, unbroken in runs], tmp_path, ranks=1)
    assert done.stdout.count("Resuming from") == 2 * len(stages), done.stderr
    for broken, unbroken in runs:
        exits = read_records(broken["output_dir"].with_suffix(".exits"))
        assert exits[:2] == [[-signal.SIGKILL, ["checkpoint-4"]]] * 2
        assert seen_by_worker(broken)["steps"][0] == 5
        folders = broken["output_dir"], unbroken["output_dir"]
        logs = [json.loads((folder / "trainer_state.json").read_text())["log_history"] for folder in folders]
        assert 1 < logs[0][4]["epoch"] < 2
        for name in ("loss", "train_loss", "kl_coef", "reward"):
            assert curve(logs[0], name) == curve(logs[1], name)
        torch.testing.assert_close(*map(saved_weights, folders), atol=0, rtol=0)
        assert not list(folders[0].glob(".*"))


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize("step", [3, 4], ids=["between epochs", "inside one"])
def test_a_signal_saves_after_the_step_and_says_how_to_go_on(number, ending, step, train, tmp_path, capsys):
    flags = THREE_EPOCHS | {"lora_dropout": 0.3, "val_size": 1, "eval_on_start": True, "save_strategy": "no"}
    handler = signal.getsignal(number)
    with pytest.raises(ending):
        train([AtStep(step, lambda: signal.raise_signal(number))], output_dir=tmp_path / "run", **flags)
    assert "Run the same command again" in capsys.readouterr().out and signal.getsignal(number) == handler
    assert (tmp_path / "run" / f"checkpoint-{step}").is_dir()
    resumed, unbroken = train(output_dir=tmp_path / "run", **flags), train(**flags)
    assert_same_run(resumed, unbroken)
    assert curve(resumed.history, "eval_loss") == curve(unbroken.history, "eval_loss")


def test_a_second_ctrl_c_stops_at_once(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train([AtStep(1, lambda: signal.raise_signal(signal.SIGINT))] * 2, output_dir=tmp_path / "run")
    assert not list((tmp_path / "run").glob("checkpoint-*"))


def test_after_the_last_step_but_before_the_last_save(train):
    flags = THREE_EPOCHS | {"max_steps": 4, "val_size": 1, "eval_steps": 2, "load_best_model_at_end": True}
    broken, unbroken = train(**flags), train(**flags)
    for name in ("train_results.json", "adapter_model.safetensors"):
        (broken.output_dir / name).unlink()
    resumed = train(output_dir=broken.output_dir, **flags)
    assert_same_run(resumed, unbroken)
    assert (resumed.steps, resumed.metrics["train_loss"]) == (4, unbroken.metrics["train_loss"])


def test_a_reward_that_draws_random_numbers_draws_the_same(ppo, tmp_path):
    def noisy(completions):
        return [random.random() for _ in completions]

    flags = {"reward_model": None, "reward_function": noisy, "save_steps": 4}
    with pytest.raises(ConnectionAbortedError):
        ppo([Crash()], output_dir=tmp_path / "run", **flags)
    assert_same_run(ppo(output_dir=tmp_path / "run", **flags), ppo(**flags))
