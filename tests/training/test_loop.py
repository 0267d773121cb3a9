import json
import math
import os
import signal
import sys
from contextlib import suppress

import pytest
import torch
import transformers
from accelerate.optimizer import patch_optimizer_step
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from llmtune import Callback, Cancel, UsageError
from mishaps import AtStep, Crash
from reference import assert_same, curve, saved_weights
from tiny import CHATS, chat, make_model, make_tokenizer, read_records


def test_neftune_adds_noise_in_training_only(train):
    plain, noisy = (train(val_size=2, eval_on_start=True, neftune_noise_alpha=alpha) for alpha in (None, 50))
    assert curve(noisy.history)[0] != pytest.approx(curve(plain.history)[0], abs=1e-3)
    assert curve(noisy.history, "eval_loss")[0] == curve(plain.history, "eval_loss")[0]


@pytest.fixture
def poisoned():
    """A model in which the hidden states of the token for "~" go through this function."""

    def make(poison):
        model, tokenizer = make_model(), make_tokenizer()

        def hook(_, inputs, output):
            is_poisoned = (inputs[0] == tokenizer.convert_tokens_to_ids("~"))[..., None]
            return poison(output, is_poisoned) if is_poisoned.any() else output

        model.get_input_embeddings().register_forward_hook(hook)
        rows = [*CHATS[:5], chat("AlertRule here.", "~"), *CHATS[5:7]]
        flags = {"train_sampling_strategy": "sequential", "finetuning_type": "full", "save_steps": 1}
        return {"model_name_or_path": model, "tokenizer": tokenizer, "dataset": rows, **flags}

    return make


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (
            lambda states, at: states.masked_fill(at, torch.nan),
            "loss is not finite at step 2, on records 6 ",
        ),
        (lambda states, at: states + (states * 0).sqrt(), "gradient is not finite at step 2, .* 5, 6, 7, 8 "),
    ],
    ids=["loss", "gradient"],
)
def test_what_is_not_finite_names_its_rows_and_keeps_the_checkpoint(
    poison, message, train, poisoned, tmp_path
):
    with pytest.raises(UsageError, match=message):
        train(output_dir=tmp_path / "run", save_total_limit=1, **(flags := poisoned(poison)))
    assert all(weight.isfinite().all() for weight in flags["model_name_or_path"].parameters())
    assert [path.parent.name for path in (tmp_path / "run").rglob("*.safetensors")] == ["checkpoint-1"]
    assert all(
        weight.isfinite().all() for weight in saved_weights(tmp_path / "run" / "checkpoint-1").values()
    )


@pytest.mark.report
def test_a_run_that_diverges_reports_the_steps_before(train, poisoned, tmp_path):
    flags = poisoned(lambda states, at: states.masked_fill(at, torch.nan)) | {"save_steps": None}
    with pytest.raises(UsageError, match="not finite at step 2"):
        train(output_dir=tmp_path / "run", save_strategy="no", **flags)
    assert "not finished at step 1" in (tmp_path / "run" / "report.html").read_text()


class Recorder(TrainerCallback):
    """Notes each event with its step and epoch, and checks that it is given what the Trainer gives."""

    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def note(args, state, control, model, processing_class, optimizer, train_dataloader, **_):
            self.events.append((name, state.global_step, state.epoch))
            if name == "on_step_end":
                assert model.config and processing_class and optimizer.param_groups and len(train_dataloader)

        return note


@pytest.mark.parametrize(
    "flags",
    [
        {"num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "epoch", "weight_decay": 0.5},
        {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 3, "eval_on_start": True},
        {"num_train_epochs": 1.5, "warmup_steps": 2, "lr_scheduler_type": "cosine", "max_grad_norm": 0.1},
        {"num_train_epochs": 2, "dataloader_drop_last": True, "dataloader_num_workers": 1, "data_seed": 7},
        {"optim": "adafactor", "logging_strategy": "epoch", "logging_first_step": True},
        {"optim": "sgd", "max_grad_norm": 0, "save_strategy": "best", "metric_for_best_model": "loss"},
        {
            "num_train_epochs": 4,
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
            "metric_for_best_model": "loss",
        },
    ],
    ids=lambda flags: ",".join(flags),
)
def test_events_logs_and_weights_are_those_of_transformers_trainer(flags, train, dump, chat_model, tmp_path):
    shared = {"num_train_epochs": 1, "per_device_train_batch_size": 3, "learning_rate": 1e-3, "use_cpu": True}
    flags = shared | {"logging_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"} | flags
    flags |= {"per_device_eval_batch_size": 3}
    examples = [{name: line[name] for name in ("input_ids", "labels")} for line in dump(CHATS)]
    evaluation = examples[:3]  # one batch, since the Trainer's mean of batches is not a mean over tokens
    ours, theirs = Recorder(), Recorder()
    result = train([ours], finetuning_type="full", eval_dataset=CHATS[:3], **flags)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    peer = Trainer(
        AutoModelForCausalLM.from_pretrained(chat_model),
        TrainingArguments(tmp_path / "peer", **flags),
        DataCollatorForSeq2Seq(tokenizer),
        examples,
        evaluation,
        tokenizer,
        callbacks=[theirs],
    )
    peer.train()

    assert ours.events == theirs.events
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss", "epoch"):
        assert curve(result.history, name) == pytest.approx(curve(peer.state.log_history, name), rel=2e-3), (
            name
        )
    assert_same(result.model, peer.model, atol=2e-2)
    checkpoints = [
        sorted(path.name for path in run.glob("checkpoint-*"))
        for run in (result.output_dir, tmp_path / "peer")
    ]
    assert checkpoints[0] == checkpoints[1]


def test_early_stopping_keeps_its_patience_through_a_resume(train, tmp_path):
    flags = {"val_size": 2, "max_steps": 20, "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    flags |= {"output_dir": tmp_path / "run", "restore_callback_states_from_checkpoint": True}

    def impatient():
        return EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=100)

    with pytest.raises(ConnectionAbortedError):
        train([impatient(), Crash(step=4)], **flags)
    assert train([impatient()], **flags).steps == 5


def test_tokens_operations_and_memory_are_counted_when_asked(train, dump):
    tokens = sum(len(line["input_ids"]) for line in dump(CHATS))
    result = train(include_num_input_tokens_seen=True, skip_memory_metrics=False, logging_steps=1)
    assert curve(result.history, "num_input_tokens_seen")[-1] == tokens
    assert len(curve(result.history, "train_tokens_per_second")) == result.steps
    assert result.metrics["total_flos"] == 6 * tokens * result.model.num_parameters(exclude_embeddings=True)
    assert "train_mem_cpu_alloc_delta" in result.metrics


def test_grouping_by_length_resumes_in_the_same_order(train, tmp_path):
    flags = {"train_sampling_strategy": "group_by_length", "num_train_epochs": 3, "save_steps": 1}
    flags |= {"dataset": CHATS * 2, "per_device_train_batch_size": 2, "logging_steps": 1}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(step=12)], output_dir=tmp_path / "run", **flags)
    assert curve(train(output_dir=tmp_path / "run", **flags).history) == curve(train(**flags).history)


def test_each_log_is_in_metrics_jsonl_before_the_next_step(train, tmp_path):
    file, seen = tmp_path / "run" / "metrics.jsonl", []
    flags = {"output_dir": file.parent, "max_steps": 4, "logging_steps": 1, "val_size": 2, "eval_steps": 2}
    result = train([AtStep(3, lambda: seen.extend(read_records(file)))], **flags)
    first, *logs, last = read_records(file)
    assert first == {"status": "training", "step": 0, "max_steps": 4}
    assert logs == [{"status": "training", "max_steps": 4} | entry for entry in result.history]
    assert last == {"status": "finished", "step": 4, "max_steps": 4} | result.metrics
    assert seen == [first, *logs[:3]] and "eval_loss" in seen[-1]


class Cancelling(Callback):
    def on_log(self, logs):
        if logs["step"] == 3:
            raise Cancel


@pytest.mark.parametrize(
    ("callback", "ending"),
    [
        (Crash(step=3), {"status": "failed", "error": "ConnectionAbortedError"}),
        (AtStep(3, lambda: signal.raise_signal(signal.SIGTERM)), {"status": "stopped"}),
        (Cancelling(), {"status": "cancelled"}),
    ],
    ids=["failed", "stopped", "cancelled"],
)
def test_metrics_jsonl_says_how_a_run_ended_and_has_each_step_once(callback, ending, train, tmp_path):
    flags = {"output_dir": tmp_path / "run", "max_steps": 5, "logging_steps": 1, "save_steps": 2}
    with suppress(ConnectionAbortedError, SystemExit):
        train([callback], **flags)
    assert read_records(tmp_path / "run" / "metrics.jsonl")[-1].items() >= (ending | {"step": 3}).items()
    train(**flags)
    *lines, last = read_records(tmp_path / "run" / "metrics.jsonl")
    assert [line["step"] for line in lines if "loss" in line] == [1, 2, 3, 4, 5]
    assert {line["status"] for line in lines} == {"training"} and last["status"] == "finished"


def test_a_checkpoint_holds_a_rollout_as_tensors(ppo):
    folder = ppo(max_new_tokens=24, save_steps=1, max_steps=1).output_dir / "checkpoint-1"
    rollout = load_file(folder / "objective.safetensors")
    assert len(rollout["advantages"]) == rollout["loss_mask"].sum() > 0
    assert sum(tensor.nbytes for tensor in rollout.values()) < 22 * len(rollout["ids"])
    assert (
        json.loads((folder / "checkpoint.json").read_text())["progress"]["objective"]
        .keys()
        .isdisjoint(rollout)
    )


@pytest.mark.slow
def test_the_callers_process_and_tokenizer_are_left_as_they_were(train, monkeypatch, tmp_path):
    (tmp_path / "beside_the_reward.py").write_text("SCORE = 1.0")
    (tmp_path / "reward.py").write_text(
        "def score(prompts):\n    from beside_the_reward import SCORE\n    return [SCORE] * len(prompts)"
    )
    monkeypatch.setattr(sys, "argv", ["program", "--token", "sesame-of-the-caller"])
    tokenizer = make_tokenizer()

    def surroundings():
        before = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        return list(sys.argv), list(sys.path), dict(os.environ), before, transformers.logging.get_verbosity()

    before, was_deterministic = surroundings(), torch.are_deterministic_algorithms_enabled()
    flags = {"template": "alpaca", "new_special_tokens": "<new>", "hub_token": "sesame-of-the-caller"}
    flags |= {"report_to": "tensorboard", "full_determinism": True, "log_level": "error", "bf16": True}
    flags |= {"stage": "grpo", "reward_function": f"{tmp_path}/reward.py:score", "max_new_tokens": 2}
    train(model_name_or_path=make_model(), tokenizer=tokenizer, max_steps=1, **flags)
    assert surroundings() == before and torch.are_deterministic_algorithms_enabled() == was_deterministic


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_schedule_waits_for_a_step_that_fp16_skips(device, train):
    class Overflow(TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            if device == "cpu":  # which refuses --fp16, although torch has a scaler for it
                args.fp16, optimizer.scaler = True, torch.amp.GradScaler("cpu", init_scale=1)
                optimizer.scaler.scale(torch.ones(1))
                optimizer._accelerate_step_called = False
                optimizer._optimizer_original_step_method = optimizer.optimizer.step
                optimizer._optimizer_patched_step_method = patch_optimizer_step(
                    optimizer, optimizer.optimizer.step
                )
            weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)
            weight.register_hook(lambda gradient: gradient + (math.inf if state.global_step == 1 else 0))

    flags = {"use_cpu": device == "cpu", "fp16": device == "cuda", "max_steps": 4, "logging_steps": 1}
    history = train([Overflow()], **flags).history
    is_skipped = [not math.isfinite(norm) for norm in curve(history, "grad_norm")]
    updates = [step - sum(is_skipped[:step]) for step in range(4)]
    assert is_skipped[1] and curve(history, "learning_rate") == pytest.approx(
        [1e-2 * (1 - n / 4) for n in updates]
    )
