"""Promise 4: a run that is stopped and resumed ends on the weights of an unbroken one."""

import pytest
import torch
from transformers import TrainerCallback

from llmtune import Callback, Cancel, UsageError
from reference import curve, saved_weights
from tiny import CHATS, PAIRS, read_rows

THREE_EPOCHS = {"num_train_epochs": 3, "per_device_train_batch_size": 3}
TEXT = [{"text": message["content"]} for row in CHATS for message in row["messages"]]


class Crash(TrainerCallback):
    def __init__(self, step=5):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise ConnectionAbortedError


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
    resumed = train(output_dir=tmp_path / "broken", resume_from_checkpoint=True, **flags)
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
        ppo(output_dir=tmp_path / "broken", resume_from_checkpoint=True, **flags),
        ppo(**flags),
    )
    assert_same_run(resumed, unbroken)
    assert len(set(curve(unbroken.history, "kl_coef"))) > 2
    assert curve(resumed.history, "kl_coef") == curve(unbroken.history, "kl_coef")
    assert read_rows(resumed.output_dir / "rollouts.jsonl") == read_rows(
        unbroken.output_dir / "rollouts.jsonl"
    )


def test_after_a_cancel(train):
    cancelled = train([CancelAtStep4()], **THREE_EPOCHS)
    assert (cancelled.cancelled, cancelled.steps) == (True, 4)
    resumed = train(output_dir=cancelled.output_dir, resume_from_checkpoint=True, **THREE_EPOCHS)
    assert_same_run(resumed, train(**THREE_EPOCHS))


def test_a_checkpoint_without_its_optimizer_is_refused(train):
    run = train().output_dir
    (run / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(UsageError, match=r"it has no optimizer\.pt"):
        train(output_dir=run, resume_from_checkpoint=True)
