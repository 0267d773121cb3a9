"""Promise 4: a run that is stopped and resumed ends on the weights of an unbroken one."""

import pytest
import torch
from transformers import TrainerCallback

from llmtune import Callback, Cancel, UsageError
from reference import curve, saved_weights
from tiny import CHATS

THREE_EPOCHS = {"num_train_epochs": 3, "per_device_train_batch_size": 3}
TEXT = [{"text": message["content"]} for row in CHATS for message in row["messages"]]


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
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
