"""Promise 2: one global batch gives one gradient, however it is divided."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from reference import curve, mean_loss, saved_weights
from tiny import CHATS, PAIRS, THUMBS, chat, read_records, save_model, write_records

# A step of plain SGD shows the gradient itself, where Adam would hide its scale.
SGD = {"finetuning_type": "full", "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1}
ONE_AND_FIFTY = [chat("Say nothing.", ""), chat("Say a lot.", "~" * 49)]


@pytest.mark.parametrize(("size", "accumulation", "ranks"), [(2, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_every_label_weighs_the_same(size, accumulation, ranks, train, launch, dump, chat_model, tmp_path):
    sequences = [(line["input_ids"], line["labels"]) for line in dump(ONE_AND_FIFTY)]
    assert [sum(label != -100 for label in labels) for _, labels in sequences] == [1, 50]
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    mean_loss(model, sequences).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    flags = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation, **SGD}
    flags["dataset"] = tmp_path / "rows.jsonl"
    run = launch(**flags) if ranks == 2 else train(**flags).output_dir
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
@pytest.mark.parametrize(
    "division",
    [
        {"micro_batch_tokens": 1},
        {"micro_batch_tokens": 100},
        {"packing": False},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"activation_checkpointing": True, "micro_batch_tokens": 100},
    ],
    ids=str,
)
def test_a_division_keeps_the_trajectory(family, division, train, tmp_path):
    flags = {"model_name_or_path": save_model(tmp_path / "model", family), "dataset": CHATS[:7], **SGD}
    undivided, divided = train(**flags), train(**flags | division)
    is_checkpointed = any(
        getattr(module, "gradient_checkpointing", False) for module in divided.model.modules()
    )
    assert is_checkpointed == ("activation_checkpointing" in division)
    for name in ("loss", "grad_norm", "token_accuracy"):
        assert curve(divided.history, name) == pytest.approx(curve(undivided.history, name), abs=1e-4)
    torch.testing.assert_close(saved_weights(divided.output_dir), saved_weights(undivided.output_dir))


def test_two_ranks_equal_one_when_nothing_divides_evenly(train, launch):
    """The last step has one example, so one rank is idle; three are held out."""
    flags = {"val_size": 3, "num_train_epochs": 2, "micro_batch_tokens": 60, "optim": "sgd"}
    alone, together = train(**flags), launch(**flags, per_device_train_batch_size=2)
    assert_same_run(together, alone.output_dir, ("loss", "grad_norm", "eval_loss", "eval_token_accuracy"))


def assert_same_run(one, other, metrics):
    histories = [json.loads((run / "trainer_state.json").read_text())["log_history"] for run in (one, other)]
    for name in metrics:
        assert curve(histories[0], name) == pytest.approx(curve(histories[1], name), abs=1e-4) != []
    torch.testing.assert_close(saved_weights(one), saved_weights(other))


def test_a_reward_model_is_the_same_however_it_is_divided(train, launch, tmp_path):
    flags = {"stage": "rm", "dataset": write_records(tmp_path / "pairs.jsonl", PAIRS), "val_size": 3, **SGD}
    undivided, metrics = train(**flags).output_dir, ("loss", "grad_norm", "eval_margin", "eval_score_std")
    assert_same_run(train(**flags, packing=False, micro_batch_tokens=1).output_dir, undivided, metrics)
    assert_same_run(launch(**flags, per_device_train_batch_size=2), undivided, metrics)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_ppo_is_the_same_however_it_is_divided(critic, ppo, launch):
    """Its answers, and so the statistics that it whitens by, do not depend on the ranks either."""
    flags = {"critic": critic, "val_size": 3, "optim": "sgd", "learning_rate": 0.05, "ppo_target": 1}
    undivided = ppo(**flags).output_dir
    small = {"generation_batch_size": 1, "micro_batch_tokens": 1, "activation_checkpointing": True}
    for run in (
        ppo(**flags, **small).output_dir,
        ppo(**flags, packing=False).output_dir,
        ppo(run=launch, **flags, per_device_train_batch_size=1),
    ):
        assert_same_run(run, undivided, ("loss", "grad_norm", "reward", "kl", "eval_reward"))
        answers = [
            [line["answer"] for line in read_records(folder / "rollouts.jsonl")]
            for folder in (run, undivided)
        ]
        assert answers[0] == answers[1]


@pytest.mark.parametrize("stage", ["kto", "distill"])
def test_kto_and_distillation_are_the_same_however_they_are_divided(stage, train, launch, sft_run, tmp_path):
    """KTO's KL is estimated over the whole step, and the student samples with each record's own noise."""
    stage_flags = {
        "kto": {"dataset": write_records(tmp_path / "thumbs.jsonl", THUMBS), "num_train_epochs": 2},
        "distill": {"teacher_model": sft_run, "distill_on": "samples", "max_new_tokens": 5},
    }
    flags = {"stage": stage, "val_size": 3, **SGD, **stage_flags[stage]}
    undivided, metrics = (
        train(**flags).output_dir,
        ("loss", "grad_norm", "eval_loss", *(["kl"] * (stage == "kto"))),
    )
    assert_same_run(train(**flags, packing=False, micro_batch_tokens=1).output_dir, undivided, metrics)
    assert_same_run(launch(**flags, per_device_train_batch_size=2), undivided, metrics)
