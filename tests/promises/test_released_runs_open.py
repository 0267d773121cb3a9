"""Runs and checkpoints that the released code wrote still open, resume and export."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import llmtune
from llmtune.runs.store import removal
from processes import run_jobs, seen_by_worker
from reference import (
    assert_same,
    curve,
    load_plain,
    plain_answer,
    plain_scores,
    sample_as_released,
    saved_weights,
)
from tiny import CHATS, PAIRS, ROOT, chat, read_records, save_model, write_records

pytestmark = pytest.mark.released

VERSION_1, VERSION_2 = "d0d89d5", "22d1457"
TEXT = [{"text": message["content"]} for record in CHATS for message in record["messages"]]
ONLINE = {"reward_function": f"{ROOT}/tests/first_token.py:reward", "max_new_tokens": 5}
PPO = {"stage": "ppo", **ONLINE, "ppo_buffer_size": 2, "ppo_target": 1.0, "ppo_max_drift": 100}
# Each crashes after step 5. Its checkpoint of step 3 is inside an epoch, and inside any rollout.
ALONE = {
    "pt": {"stage": "pt", "dataset": TEXT, "cutoff_len": 32, "finetuning_type": "full"},
    "sft": {"lora_dropout": 0.3, "val_size": 1, "eval_steps": 3, "load_best_model_at_end": True},
    "sft-streamed": {
        "streaming": True,
        "finetuning_type": "freeze",
        "predict_with_generate": True,
        "val_size": 1,
        "max_new_tokens": 2,
    },
    "sft-qlora": {"quantization_bit": 4, "max_tokens_per_row": 64},
    "sft-instructed": {"system_prompt": "Be brief.", "source_prefix": "Q: "},
    "rm": {"stage": "rm", "dataset": PAIRS, "val_size": 1},
    "dpo": {"stage": "dpo", "dataset": PAIRS, "pref_ftx": 0.1},
    "ppo": PPO,
    "ppo-critic": PPO | {"critic": "separate"},
    "grpo": {"stage": "grpo", **ONLINE, "num_generations": 3, "grpo_epochs": 2, "grpo_kl_coef": 0.1},
}
RENAMED_METRICS = {
    "drift": "approx_kl",
    "answer_length": "completion_length",
    "eval_answer_length": "eval_completion_length",
    "tied_groups": "frac_reward_zero_std",
}
LAUNCHED = {
    "sft-ddp": {"lora_dropout": 0.3},
    "dpo-zero2": {"stage": "dpo", "dataset": PAIRS, "deepspeed": "zero2"},
    "ppo-zero3": PPO | {"deepspeed": "zero3"},
}


def as_today(job):
    """Takes the upgrade steps of CHANGELOG.md. With the released noise, an RL run must end as it did."""
    renamed = {"ppo_max_drift": "target_kl", "max_tokens_per_row": "micro_batch_tokens"}
    job = {renamed.get(name, name): value for name, value in job.items()}
    if job.get("metric_for_best_model") == "answer_length":
        job["metric_for_best_model"] = "completion_length"
    return job | {"mishaps": {"samples_as_released": True}}


def check_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, chat_model, chats):
    """Returns for each case the released code's unbroken run, and its broken one that today's has resumed."""
    folder, checkout = (
        tmp_path_factory.mktemp("runs"),
        check_out(VERSION_1, tmp_path_factory.mktemp("released")),
    )
    with (checkout / "tests/worker.py").open("a") as worker:  # that release lacks `ranks.linger_at_exit`
        worker.write("import time\ntime.sleep(0.3)\n")
    shared = {"model_name_or_path": chat_model, "dataset": chats, "cache_dir": folder, "max_steps": 7}
    shared |= {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "save_steps": 3, "logging_steps": 1}
    shared |= {"bf16": False, "use_cpu": True}
    jobs = {}
    for cases, ranks in ((ALONE, 1), (LAUNCHED, 2)):
        pairs = {
            name: [shared | flags | {"output_dir": folder / f"{name}-{side}"} for side in ("whole", "broken")]
            for name, flags in cases.items()
        }
        released = [
            job
            for unbroken, broken in pairs.values()
            for job in (unbroken, broken | {"mishaps": {"crash_at": 5}})
        ]
        done = run_jobs(released, folder, ranks, checkout=checkout)
        assert done.returncode == 0, done.stderr[-9000:]
        done = run_jobs([as_today(broken) for _, broken in pairs.values()], folder, ranks)
        assert done.returncode == 0, done.stderr[-9000:]
        jobs |= pairs
    return jobs


def history(run):
    return json.loads((run / "trainer_state.json").read_text())["log_history"]


def assert_renamed(unbroken, resumed):
    """The resumed run's history has each metric under today's name, before its checkpoint and after it."""
    for old, new in RENAMED_METRICS.items():
        assert curve(history(resumed), new) == pytest.approx(
            curve(history(unbroken), old), rel=1e-3, abs=1e-6
        )
        assert not curve(history(resumed), old)
    (released,), (current,) = llmtune.list_runs(unbroken), llmtune.list_runs(resumed)
    assert released.metrics.keys() <= current.metrics.keys()


@pytest.mark.parametrize("name", ALONE | LAUNCHED)
def test_a_checkpoint_resumes_onto_the_weights_of_the_released_codes_unbroken_run(name, runs):
    seen = seen_by_worker(runs[name][1])
    assert (seen.get("error"), seen["steps"]) == (None, [4, 5, 6, 7])
    unbroken, resumed = (job["output_dir"] for job in runs[name])
    versions = [
        yaml.safe_load((run / "llmtune.yaml").read_text())["format_version"] for run in (unbroken, resumed)
    ]
    assert versions == [1, 3]
    for metric in ("loss", "grad_norm", "learning_rate", "eval_loss", "reward", "kl_coef", "train_loss"):
        assert curve(history(resumed), metric) == pytest.approx(
            curve(history(unbroken), metric), rel=1e-4, abs=1e-6
        )
    torch.testing.assert_close(saved_weights(resumed), saved_weights(unbroken), atol=1e-5, rtol=0)
    assert curve(read_records(resumed / "metrics.jsonl")) == curve(history(resumed))
    assert_renamed(unbroken, resumed)


@pytest.mark.parametrize("part", ["", "checkpoint-3"])
@pytest.mark.parametrize("name", ["pt", "sft", "dpo", "ppo", "grpo", "ppo-zero3"])
def test_a_policy_exports_as_what_stock_libraries_load(name, part, runs, export):
    run = runs[name][0]["output_dir"] / part
    assert_same(AutoModelForCausalLM.from_pretrained(export(run)), load_plain(run))


@pytest.mark.parametrize("name", ["pt", "sft", "dpo", "ppo", "grpo"])
def test_a_policy_predicts_and_trains_on(name, runs, predict, train):
    run, messages = runs[name][0]["output_dir"], CHATS[0]["messages"][:-1]
    expected = plain_answer(load_plain(run), AutoTokenizer.from_pretrained(run), messages)
    assert predict(run, [{"messages": messages}], max_new_tokens=8)[0]["prediction"] == expected
    assert_same(train(model_name_or_path=run, max_steps=1, learning_rate=0).model, load_plain(run))


def test_an_export_gains_the_system_prompt_that_only_the_settings_held(runs, export):
    run = runs["sft-instructed"][0]["output_dir"]
    bare, exported = map(AutoTokenizer.from_pretrained, (run, export(run)))
    expected = bare.apply_chat_template(chat("Q: Hi", system="Be brief.")["messages"], tokenize=False)
    assert exported.apply_chat_template(chat("Hi")["messages"], tokenize=False) == expected


def test_a_reward_model_scores_exports_and_rewards(runs, predict, export, ppo):
    run, messages = runs["rm"][0]["output_dir"], CHATS[0]["messages"]
    expected = pytest.approx(plain_scores(run, [messages]).item(), abs=1e-5)
    assert predict(run, [{"messages": messages}])[0]["score"] == expected
    inputs = AutoTokenizer.from_pretrained(folder := export(run)).apply_chat_template(
        messages, return_tensors="pt"
    )
    assert AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.item() == expected
    assert curve(ppo(reward_model=run, max_steps=1).history, "reward")[0] != 0


@pytest.mark.parametrize("name", ["sft-qlora", "dpo", "grpo"])
def test_the_saved_settings_run_again(name, runs, command, tmp_path, monkeypatch):
    monkeypatch.setattr("llmtune.generation.sampling.sample_tokens", sample_as_released)
    run = runs[name][0]["output_dir"]
    data = {"dataset": write_records(tmp_path / "pairs.jsonl", PAIRS)} if name == "dpo" else {}
    command(str(run / "llmtune.yaml"), output_dir=tmp_path / "again", **data)
    torch.testing.assert_close(saved_weights(tmp_path / "again"), saved_weights(run), atol=1e-5, rtol=0)


@pytest.mark.parametrize("commit", [VERSION_1, VERSION_2])
def test_a_run_resumes_on_the_defaults_of_its_release(commit, chat_model, chats, export, tmp_path):
    """Today's have other rates, a warm-up, longer completions, no router loss and fewer checkpoints."""
    experts = save_model(tmp_path / "experts", "qwen3_moe", router_aux_loss_coef=0.5)
    shared = {"model_name_or_path": chat_model, "dataset": chats, "cache_dir": tmp_path, "max_steps": 10}
    shared |= {"per_device_train_batch_size": 2, "save_steps": 3, "bf16": False, "use_cpu": True}
    cases = {
        "dpo": {"stage": "dpo", "dataset": PAIRS, "overwrite_output_dir": True},
        "grpo": {"stage": "grpo", "reward_function": ONLINE["reward_function"], "num_generations": 2},
        "ppo": PPO
        | {"val_size": 1, "eval_steps": 3, "metric_for_best_model": "answer_length"}
        # Version 1 did not save the steps since the last log.
        | {"logging_steps": 1 if commit == VERSION_1 else 4},
        "experts": {"model_name_or_path": experts},
    }
    complete, broken = (
        [shared | flags | {"output_dir": tmp_path / f"{name}-{side}"} for name, flags in cases.items()]
        for side in ("whole", "broken")
    )
    (checkout := tmp_path / "released").mkdir()
    crashing = [job | {"mishaps": {"crash_at": 5}} for job in broken]
    for jobs, options in (
        (complete + crashing, {"checkout": check_out(commit, checkout)}),
        (list(map(as_today, broken)), {}),
    ):
        done = run_jobs(jobs, tmp_path, 1, **options)
        assert done.returncode == 0, done.stderr[-9000:]
    for unbroken, resumed in zip(complete, broken, strict=True):
        assert seen_by_worker(resumed)["steps"] == list(range(4, 11))
        one, other = unbroken["output_dir"], resumed["output_dir"]
        assert curve(history(other), "learning_rate") == curve(history(one), "learning_rate")
        torch.testing.assert_close(saved_weights(other), saved_weights(one), atol=1e-5, rtol=0)
        assert (other / "checkpoint-3").is_dir()
        assert_same(AutoModelForCausalLM.from_pretrained(export(one)), load_plain(one))
        assert_renamed(one, other)


@pytest.mark.parametrize("commit", [VERSION_1, VERSION_2])
def test_sharded_checkpoints_resume_on_other_processes(commit, chat_model, chats, tmp_path):
    """Version 1 could not run FSDP on CPUs, so the tests of the engines write its files."""
    shared = {"model_name_or_path": chat_model, "dataset": chats, "cache_dir": tmp_path, "max_steps": 5}
    shared |= {"per_device_train_batch_size": 2, "save_steps": 3, "bf16": False, "use_cpu": True}
    shared |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4}
    cases = [{"deepspeed": "zero2", "finetuning_type": "full"}, {"deepspeed": "zero3"}]
    cases += [{"fsdp": True, "finetuning_type": "full"}, {"fsdp": True}] if commit == VERSION_2 else []
    unbroken = [shared | flags | {"output_dir": tmp_path / f"whole{n}"} for n, flags in enumerate(cases)]
    resumed = [
        job
        | {
            "output_dir": f"{job['output_dir']}-resumed",
            "resume_from_checkpoint": job["output_dir"] / "checkpoint-3",
        }
        for job in unbroken
    ]
    (checkout := tmp_path / "released").mkdir()
    with (check_out(commit, checkout) / "tests/worker.py").open("a") as worker:
        worker.write("import time\ntime.sleep(0.3)\n")
    for jobs, options in ((unbroken, {"checkout": checkout}), (resumed, {"ranks": 3})):
        done = run_jobs(jobs, tmp_path, **options)
        assert done.returncode == 0, done.stderr[-9000:]
    for one, other in zip(unbroken, resumed, strict=True):
        assert (seen_by_worker(other).get("error"), seen_by_worker(other)["steps"]) == (None, [4, 5])
        weights = saved_weights(Path(other["output_dir"])), saved_weights(one["output_dir"])
        torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("commit", [VERSION_1, VERSION_2])
def test_a_parent_that_was_retrained_is_named(commit, chat_model, chats, train, evaluate, tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    shared = {"dataset": chats, "cache_dir": tmp_path, "max_steps": 1, "bf16": False, "use_cpu": True}
    jobs = [
        shared | {"model_name_or_path": chat_model, "output_dir": parent},
        shared | {"model_name_or_path": parent, "output_dir": child, "finetuning_type": "full"},
    ]
    (checkout := tmp_path / "released").mkdir()
    done = run_jobs(jobs, tmp_path, 1, checkout=check_out(commit, checkout))
    assert done.returncode == 0, done.stderr[-9000:]
    compared = evaluate(child, "loss", CHATS, compare="base")["compared"]
    assert compared["metrics"] == pytest.approx(evaluate(chat_model, "loss", CHATS)["metrics"])
    other_base = save_model(tmp_path / "other", "qwen2")
    train(model_name_or_path=other_base, output_dir=parent, overwrite_output_dir=True)
    with pytest.raises(llmtune.UsageError, match=f"began from {parent}, which has changed"):
        llmtune.evaluate(child, task="loss", dataset=CHATS, compare="base")


@pytest.mark.parametrize("commit", [VERSION_1, VERSION_2])
def test_a_deletion_removes_all_of_a_run_and_nothing_else(commit, chat_model, chats, tmp_path):
    folder = tmp_path / "runs"
    shared = {"model_name_or_path": chat_model, "dataset": chats, "cache_dir": tmp_path, "max_steps": 1}
    shared |= {"per_device_train_batch_size": 2, "save_steps": 1, "bf16": False, "use_cpu": True}
    cases = {
        "full": {"finetuning_type": "full", "plot_loss": True, "report_to": "tensorboard"},
        "child": {"model_name_or_path": folder / "full"},
        "ppo": ALONE["ppo-critic"],
    }
    jobs = [shared | flags | {"output_dir": folder / name} for name, flags in cases.items()]
    (checkout := tmp_path / "released").mkdir()
    done = run_jobs(jobs, tmp_path, 1, checkout=check_out(commit, checkout))
    assert done.returncode == 0, done.stderr[-9000:]

    removal.delete(folder / "full")
    llmtune.load(folder / "child").chat("Hi", max_new_tokens=1)
    merged = {folder / "child" / name for name in ("config.json", "model.safetensors")}  # by its user
    for file in merged:
        file.write_text("{}")
    removal.delete(folder / "child")
    removal.delete(folder / "ppo")
    assert {*folder.glob("*/*")} == merged
