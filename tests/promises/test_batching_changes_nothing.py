"""Promise 2: one global batch gives one gradient, however it is divided."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from processes import run_jobs, seen_by_worker
from reference import curve, mean_loss, saved_weights
from tiny import CHATS, PAIRS, THUMBS, chat, read_records, save_model, write_records

# A step of plain SGD shows the gradient itself, where Adam would hide its scale.
SGD = {"finetuning_type": "full", "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1}
ONE_AND_FIFTY = [chat("Say nothing.", ""), chat("Say a lot.", "~" * 49)]
METRICS = {
    "rm": ("loss", "grad_norm", "eval_margin", "eval_score_std"),
    "kto": ("loss", "grad_norm", "eval_loss", "kl"),
    "distill": ("loss", "grad_norm", "eval_loss"),
    "ppo-shared": ("loss", "grad_norm", "reward", "kl", "eval_reward"),
    "ppo-separate": ("loss", "grad_norm", "reward", "kl", "eval_reward"),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory, sft_run, rm_run):
    folder = tmp_path_factory.mktemp("cases")
    pairs, thumbs = (
        write_records(folder / "pairs.jsonl", PAIRS),
        write_records(folder / "thumbs.jsonl", THUMBS),
    )
    held_out = {"val_size": 3, "per_device_train_batch_size": 4}
    sampled = {"teacher_model": sft_run, "distill_on": "samples", "max_new_tokens": 5}
    ppo = {
        **{"stage": "ppo", "model_name_or_path": sft_run, "reward_model": rm_run, "val_size": 3},
        **{"max_new_tokens": 6, "per_device_train_batch_size": 2, "ppo_buffer_size": 2, "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": 0.05, "ppo_target": 1},
    }
    return {
        "labels": {
            "dataset": write_records(folder / "labels.jsonl", ONE_AND_FIFTY),
            "per_device_train_batch_size": 2,
            **SGD,
        },
        "rm": {"stage": "rm", "dataset": pairs, **held_out, **SGD},
        "kto": {"stage": "kto", "dataset": thumbs, "num_train_epochs": 2, **held_out, **SGD},
        "distill": {"stage": "distill", **sampled, **held_out, **SGD},
        "ppo-shared": ppo | {"critic": "shared"},
        "ppo-separate": ppo | {"critic": "separate"},
    }


@pytest.fixture(scope="module")
def on_two_ranks(cases, tmp_path_factory, chat_model, chats):
    """One launch runs every case, with half of its batch on each rank. Gives their output directories."""
    folder, jobs = tmp_path_factory.mktemp("two-ranks"), {}
    shared = {"model_name_or_path": chat_model, "dataset": chats, "num_train_epochs": 1, "cache_dir": folder}
    for name, flags in cases.items():
        jobs[name] = shared | flags | {"output_dir": folder / name, "bf16": False, "use_cpu": True}
        jobs[name]["per_device_train_batch_size"] //= 2
    done = run_jobs(list(jobs.values()), folder)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    assert not [
        error for job in jobs.values() for rank in (0, 1) if (error := seen_by_worker(job, rank).get("error"))
    ]
    return {name: job["output_dir"] for name, job in jobs.items()}


@pytest.mark.parametrize(
    ("size", "accumulation", "ranks"), [(2, 1, 1), (1, 2, 1), pytest.param(1, 1, 2, marks=pytest.mark.slow)]
)
def test_every_label_weighs_the_same(size, accumulation, ranks, cases, train, dump, chat_model, request):
    sequences = [(line["input_ids"], line["labels"]) for line in dump(ONE_AND_FIFTY)]
    assert [sum(label != -100 for label in labels) for _, labels in sequences] == [1, 50]
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    mean_loss(model, sequences).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    flags = cases["labels"] | {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation,
    }
    run = request.getfixturevalue("on_two_ranks")["labels"] if ranks == 2 else train(**flags).output_dir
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


@pytest.mark.parametrize("case", ["rm", "kto", "distill"])
def test_other_stages_are_the_same_however_they_are_divided(case, cases, train):
    """KTO's KL is estimated over the whole step, and the student samples with each record's own noise."""
    undivided, divided = train(**cases[case]), train(**cases[case], packing=False, micro_batch_tokens=1)
    assert_same_run(divided.output_dir, undivided.output_dir, METRICS[case])


@pytest.mark.parametrize("case", ["ppo-shared", "ppo-separate"])
def test_ppo_is_the_same_however_it_is_divided(case, cases, train):
    undivided = train(**cases[case]).output_dir
    small = {"generation_batch_size": 1, "micro_batch_tokens": 1, "activation_checkpointing": True}
    for division in (small, {"packing": False}):
        run = train(**cases[case], **division).output_dir
        assert_same_run(run, undivided, METRICS[case])
        assert answers(run) == answers(undivided)


@pytest.mark.slow
@pytest.mark.parametrize("case", METRICS)
def test_other_stages_are_the_same_on_two_ranks(case, cases, on_two_ranks, train):
    """PPO's answers, and so the statistics that it whitens by, do not depend on the ranks either."""
    alone = train(**cases[case]).output_dir
    assert_same_run(on_two_ranks[case], alone, METRICS[case])
    if case.startswith("ppo"):
        assert answers(on_two_ranks[case]) == answers(alone)


def answers(run):
    return [line["answer"] for line in read_records(run / "rollouts.jsonl")]
