"""What can go wrong between two ranks. One launch runs the cases that both ranks survive."""

import json

import pytest
import torch

import llmtune
from llmtune import UsageError
from llmtune.core.config.yaml_files import read_mapping
from llmtune.runs.store.checkpoints import read_checkpoint
from processes import run_jobs, seen_by_worker
from reference import curve, load_plain, saved_weights
from tiny import CHATS, write_records

pytestmark = pytest.mark.slow

FLAGS = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
ZERO3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
# The loss falls, so with this direction the first evaluation stays the best.
IMPATIENT = {"early_stopping_steps": 2, "eval_steps": 1, "greater_is_better": True, "eval_jackknife": True}
IMPATIENT |= {"eval_dataset": CHATS[:3]}
OWN_OPTIMIZER = {
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto"}},
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, chat_model, chats, sft_run, rm_run):
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"model_name_or_path": chat_model, "dataset": chats, "bf16": False, "use_cpu": True, **FLAGS}
    ppo = {"stage": "ppo", "model_name_or_path": sft_run, "reward_model": rm_run, "max_new_tokens": 4}
    own_optimizer = {"deepspeed": OWN_OPTIMIZER, "optim": None, "save_steps": 2}
    diverging = {"finetuning_type": "full", "learning_rate": 1e30, "save_steps": 1}
    cases = {
        "alone": {"per_device_train_batch_size": 4},
        "impatient": IMPATIENT,
        "impatient-zero3": IMPATIENT | {"deepspeed": ZERO3},
        "terminated": {"mishaps": {"terminate_last_rank_at": 3}},
        "terminated-zero2": {"mishaps": {"terminate_last_rank_at": 3}, "deepspeed": "zero2"},
        "short-of-memory": {"mishaps": {"tokens_that_fit": [None, 70]}, "auto_find_batch_size": True},
        "diverged-zero2": {"deepspeed": "zero2", **diverging},
        "diverged-zero3": {"deepspeed": ZERO3, **diverging},
        "bf16-zero2": {"deepspeed": "zero2", "bf16": True},
        "bf16-zero3": {"deepspeed": ZERO3, "bf16": True, "finetuning_type": "full"},
        "bf16-ppo": {"deepspeed": ZERO3, "bf16": True, "logging_steps": 1, "num_train_epochs": 1, **ppo},
        "from-scratch": {
            "deepspeed": ZERO3,
            "stage": "pt",
            "train_from_scratch": True,
            "dataset": write_records(folder / "text.jsonl", [{"text": str(CHATS[0])}]),
        },
        "own-optimizer": own_optimizer,
        "own-optimizer-crashed": own_optimizer | {"mishaps": {"crash_at": 3}},
        "own-optimizer-resumed": own_optimizer | {"output_dir": folder / "own-optimizer-crashed"},
    }
    made = {
        name: shared | {"output_dir": folder / name, "cache_dir": folder} | changes
        for name, changes in cases.items()
    }
    llmtune.train(**made["alone"])
    done = run_jobs(list(made.values())[1:], folder)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    return made


def history(job):
    return json.loads((job["output_dir"] / "trainer_state.json").read_text())["log_history"]


def assert_same_weights(one, other):
    torch.testing.assert_close(saved_weights(one["output_dir"]), saved_weights(other["output_dir"]))


@pytest.mark.parametrize("name", ["impatient", "impatient-zero3"])
def test_ranks_stop_early_together_and_keep_the_best_step(name, jobs, tmp_path):
    alone = jobs["alone"] | IMPATIENT | {"output_dir": tmp_path}
    assert llmtune.train(**alone).steps == 3
    assert [seen_by_worker(jobs[name], rank)["steps"] for rank in (0, 1)] == [[1, 2, 3]] * 2
    assert_same_weights(jobs[name], alone)
    ours, theirs = (read_mapping(job["output_dir"] / "eval_jackknife.json") for job in (jobs[name], alone))
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=1e-4)


def test_a_signal_to_one_rank_saves_all_and_one_process_can_go_on(jobs):
    job = {name: value for name, value in jobs["terminated"].items() if name != "mishaps"}
    assert [seen_by_worker(job, rank)["error"] for rank in (0, 1)] == ["SystemExit: 143"] * 2
    with pytest.raises(UsageError, match="A step had 4 examples, and now has 6"):
        llmtune.train(**job, gradient_accumulation_steps=3)
    llmtune.train(**job, gradient_accumulation_steps=2)
    assert_same_weights(job, jobs["alone"])


def test_ddp_keeps_its_gradients_in_one_bucket(jobs):
    assert seen_by_worker(jobs["short-of-memory"])["gradient_buffers"] == 1


def test_each_rank_hashes_its_shard_as_it_writes_and_reads_only_its_part_to_resume(jobs):
    checkpoint = read_checkpoint(jobs["bf16-zero3"]["output_dir"] / "checkpoint-6")
    assert sum("optim_states" in name for name in checkpoint.digests) == 2 and checkpoint.damage() is None
    for name, reads in (("bf16-zero3", 0), ("own-optimizer-resumed", 1)):
        hashed = (seen_by_worker(jobs[name], rank).get("hashed", []) for rank in (0, 1))
        assert [sum("optim_states" in file for file in files) for files in hashed] == [reads, reads]


def test_a_sharded_optimizer_needs_its_engine(jobs):
    with pytest.raises(UsageError, match="saved as DeepSpeed ZeRO, and"):
        llmtune.train(**jobs["alone"] | {"output_dir": jobs["terminated-zero2"]["output_dir"]})


def test_one_rank_can_lower_the_budget_for_all(jobs):
    job = jobs["short-of-memory"]
    assert (
        json.loads((job["output_dir"] / "checkpoint-6/checkpoint.json").read_text())["progress"][
            "micro_batch_tokens"
        ]
        < 70
    )
    assert_same_weights(job, jobs["alone"])


@pytest.mark.parametrize("name", ["diverged-zero2", "diverged-zero3"])
def test_divergence_stops_both_ranks(name, jobs):
    assert all("is not finite at step" in seen_by_worker(jobs[name], rank)["error"] for rank in (0, 1))
    for checkpoint in jobs[name]["output_dir"].glob("checkpoint-*"):
        assert all(weight.isfinite().all() for weight in saved_weights(checkpoint).values())


def test_bf16_stays_packed_and_near_fp32(jobs):
    for name in ("bf16-zero2", "bf16-zero3", "bf16-ppo"):
        assert "micro-batch: packed" in (jobs[name]["output_dir"] / "README.md").read_text()
    losses = curve(history(jobs["alone"]))
    assert curve(history(jobs["bf16-zero2"])) == pytest.approx(losses, abs=0.03)
    assert curve(history(jobs["bf16-zero3"]))[0] == pytest.approx(losses[0], abs=0.03)
    first = history(jobs["bf16-ppo"])[0]
    assert first["kl"] == 0 and first["approx_kl"] < 1e-3


def test_a_model_from_scratch_is_sharded_and_random(jobs):
    assert seen_by_worker(jobs["from-scratch"])["sharded_on_loading"]
    spreads = [
        weight.std()
        for weight in load_plain(jobs["from-scratch"]["output_dir"]).parameters()
        if weight.ndim > 1
    ]
    assert min(spreads) > 0.13 and max(spreads) < 0.17


def test_the_jsons_own_optimizer_and_scheduler_resume(jobs):
    assert seen_by_worker(jobs["own-optimizer-resumed"])["steps"] == [3, 4, 5, 6]
    assert_same_weights(jobs["own-optimizer-resumed"], jobs["own-optimizer"])


def test_an_error_on_one_rank_ends_the_job_with_that_error(ppo, launch, tmp_path):
    """Only rank 1 fails to import the reward, while rank 0 goes on to wait for it."""
    (tmp_path / "own.py").write_text(
        "import os\nassert os.environ['RANK'] == '0', 'no licence'\nreward = len"
    )
    ppo(run=launch, reward_function=f"{tmp_path}/own.py:reward", error="no licence")


def test_one_rank_prepares_the_data_and_may_take_longer_than_the_time_limit(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_TOKENIZING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        launch(ddp_timeout=10, overwrite_cache=True)
    assert (tmp_path / "preparations").read_text() == "."


# Opening the table is the first thing that the preparing process does.
SLOW_TOKENIZING = """
import pathlib, time, pyarrow
def slowly(*arguments, new_stream=pyarrow.ipc.new_stream):
    with pathlib.Path(__file__).with_name("preparations").open("a") as file:
        file.write(".")
    time.sleep(12)
    return new_stream(*arguments)
pyarrow.ipc.new_stream = slowly
"""
