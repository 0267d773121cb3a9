"""Promise 4: a run that is stopped and resumed ends on the weights of an unbroken one."""

import contextlib
import itertools
import json
import math
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from llmtune import Callback, Cancel, UsageError
from mishaps import AtStep, Crash
from processes import run_jobs, seen_by_worker
from reference import curve, saved_weights
from tiny import CHATS, PAIRS, THUMBS, read_records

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
        {"stage": "kto", "dataset": THUMBS},
        {"stage": "distill", "distill_on": "samples", "max_new_tokens": 3},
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
    if flags.get("stage") == "distill":
        flags = flags | {"teacher_model": train().output_dir}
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
        {"save_steps": 3, "ppo_buffer_size": 3, "ppo_epochs": 1, "target_kl": 1e-4},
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


@pytest.mark.slow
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
        assert {path.name for path in folders[0].glob(".*")} <= {".parents"}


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


def logs_of(result):
    """Returns all that a run has logged, apart from times and speeds."""
    lines = [*result.history, *read_records(result.output_dir / "metrics.jsonl")]
    lines = [
        {key: value for key, value in line.items() if not key.endswith(("runtime", "second"))}
        for line in lines
    ]
    rollouts = result.output_dir / "rollouts.jsonl"
    return [line for line in lines if len(line) > 3], rollouts.exists() and read_records(rollouts)


@pytest.mark.parametrize("crash", [3, 5, 7, 9])
def test_the_logs_equal_an_unbroken_runs(crash, train, tmp_path):
    """Checkpoints fall between two logs, and ahead of the evaluation that ends an epoch."""
    flags = THREE_EPOCHS | {
        "val_size": 1,
        "save_steps": 2,
        "logging_steps": 5,
        "stage": "dpo",
        "dataset": PAIRS,
    }
    with pytest.raises(ConnectionAbortedError):
        train([Crash(crash)], output_dir=tmp_path / "run", **flags)
    assert logs_of(train(output_dir=tmp_path / "run", **flags)) == logs_of(train(**flags))


def hang(_):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(60)


def terminate_and_hang(_):
    signal.raise_signal(signal.SIGTERM)
    hang(_)


# The calls are: steps 1 and 2, two evaluation sets, step 3, and the two sets again at the end.
@pytest.mark.parametrize(
    ("call", "mishap", "error"),
    [
        (2, lambda scores: 1 / 0, "ZeroDivisionError"),
        (4, lambda scores: [math.nan] * len(scores), "not a finite number"),
        (5, lambda scores: sys.exit(), r"called sys\.exit"),
        (7, lambda scores: dict(enumerate(scores)), "returned a dict"),
        (5, hang, r"longer than --reward_timeout 0\.5 \(.*test_resume_loses_nothing\.py, line"),
        (5, terminate_and_hang, None),
    ],
    ids=["error", "nan in evaluation", "exit", "dict in the last evaluation", "timeout", "sigterm"],
)
def test_a_failing_reward_saves_and_then_stops(call, mishap, error, train, tmp_path, monkeypatch):
    calls = itertools.count(1)

    def reward(completion_ids):
        return (mishap if next(calls) == call else list)(first_id(completion_ids))

    monkeypatch.setattr("llmtune.rewards.user_code.time_limit._GRACE", 0.1)
    flags = {"stage": "grpo", "reward_function": reward, "max_new_tokens": 3, "save_strategy": "no"}
    flags |= {"max_steps": 3, "eval_steps": 2, "eval_dataset": {"a": CHATS[:2], "b": CHATS[2:4]}}
    ending = (
        pytest.raises(UsageError, match=f"(?s){error}.*is saved")
        if error
        else pytest.raises(SystemExit, match="143")
    )
    with ending:
        train(output_dir=tmp_path / "run", reward_timeout=0.5 if mishap is hang else None, **flags)
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == [
        f"checkpoint-{ {2: 1, 7: 3}.get(call, 2) }"
    ]
    resumed, unbroken = train(output_dir=tmp_path / "run", **flags), train(**flags)
    assert_same_run(resumed, unbroken)
    assert logs_of(resumed) == logs_of(unbroken)


def test_a_run_that_its_kl_ended_does_not_go_on_after_a_kill(ppo):
    broken, unbroken = (ppo(ppo_max_kl=1e-9, num_train_epochs=3, save_steps=1) for _ in range(2))
    (broken.output_dir / "train_results.json").unlink()
    resumed = ppo(ppo_max_kl=1e-9, num_train_epochs=3, save_steps=1, output_dir=broken.output_dir)
    assert resumed.steps == unbroken.steps < 24 and logs_of(resumed) == logs_of(unbroken)


def test_a_run_is_also_saved_by_time_and_keeps_one_such_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr("llmtune.training.checkpoint.checkpointer._MINUTES_BETWEEN_SAVES", 1e-9)
    flags = THREE_EPOCHS | {"save_steps": 3, "lora_dropout": 0.3}
    for name, changes, left in [
        ("run", {}, ["checkpoint-3", "checkpoint-5"]),
        ("off", {"save_minutes": 0}, ["checkpoint-3"]),
        ("small", {"save_only_model": True, "save_minutes": 1e-9}, ["checkpoint-3", "checkpoint-5"]),
        ("never", {"save_strategy": "no"}, []),
    ]:
        with pytest.raises(ConnectionAbortedError):
            train([Crash(6)], output_dir=tmp_path / name, **flags | changes)
        assert sorted(path.name for path in tmp_path.glob(f"{name}/checkpoint-*")) == left
    resumed = train(output_dir=tmp_path / "run", **flags)
    assert sorted(path.name[-1] for path in tmp_path.glob("run/checkpoint-*")) == ["3", "6", "9"]
    assert logs_of(resumed) == logs_of(train(save_minutes=0, **flags))


@pytest.mark.parametrize("has_digests", [True, False], ids=["", "version 1"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(has_digests, train, tmp_path, caplog):
    flags = THREE_EPOCHS | {"save_steps": 2, "max_steps": 5}
    unbroken = train(**flags)
    with pytest.raises(ConnectionAbortedError):
        train([Crash()], output_dir=tmp_path / "broken", **flags)
    names = ["optimizer.pt", "trainer_state.json", "rng_state.pth"]
    for name in [*names, "adapter_model.safetensors", "checkpoint.json"] if has_digests else names:
        newest = shutil.copytree(tmp_path / "broken", tmp_path / name) / "checkpoint-4"
        content = bytearray((newest / name).read_bytes())
        if name == "checkpoint.json":
            content = content.replace(b'"micro_batch_tokens": ', b'"micro_batch_tokens":1')
        else:
            content[len(content) // 2 : len(content) // 2 + 256] = bytes(256)
        (newest / name).write_bytes(content)
        if not has_digests:
            record = json.loads((newest / "checkpoint.json").read_bytes())
            (newest / "checkpoint.json").write_text(
                json.dumps(record | {"digests": {}, "record_digest": None})
            )
        with pytest.raises(UsageError, match=f"its {name} is damaged"):
            train(resume_from_checkpoint=newest, **flags)
        assert_same_run(train(output_dir=newest.parent, **flags), unbroken)
        assert f"its {name} is damaged" in caplog.text


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_of_the_final_save_strands_nothing(train, tmp_path, monkeypatch):
    flags, rename = {"save_strategy": "no", "system_prompt": "Be brief."}, Path.replace
    unbroken, completed = train(**flags), 0
    for point in itertools.count():
        renames, run = itertools.count(), tmp_path / f"killed{point}"

        def replace(path, target, point=point, renames=renames):
            if "final" in f"{path.name}{path.parent.name}" and next(renames) == point:
                raise Killed
            return rename(path, target)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(Path, "replace", replace)
            train(output_dir=run, **flags)
            break
        assert (run / "tokenizer.json").exists() or not (run / "adapter_config.json").exists()
        resumed = train(output_dir=run, overwrite_output_dir=bool(point % 2), **flags)
        completed += resumed.model is None
        assert_same_run(resumed, unbroken)
        assert {path.name for path in run.iterdir()} == {path.name for path in unbroken.output_dir.iterdir()}
        assert read_records(run / "metrics.jsonl")[-1]["status"] == "finished"
    assert completed == point - 1 > 8  # before the first rename there is nothing to keep
