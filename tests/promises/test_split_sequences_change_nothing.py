"""Promise 2 under --sequence_parallel_size, on four ranks, against one process and stock transformers."""

import json

import pytest
import torch

import llmtune
import tiny_vision
from processes import finish, seen_by_worker, start
from reference import curve, saved_weights
from rounding import BF16, assert_same_in_bf16
from split_worker import PASSES, RANKS
from tiny import CHATS, PAIRS, ROOT, read_records, save_classifier, save_model, write_records

ZERO3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
ENGINES = {
    "ddp": {},
    "zero1": {"deepspeed": "zero1"},
    "zero2": {"deepspeed": "zero2"},
    "zero3": {"deepspeed": {"zero_optimization": ZERO3}},
    "fsdp": {"fsdp": True},
}
# Five examples make steps of 4 and 1, so that one group of ranks is left without any.
COMMON = {
    "num_train_epochs": 1,
    "val_size": 3,
    "logging_steps": 1,
    "save_strategy": "no",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # or Adam would blow up the rounding of a gradient that is almost zero
    "bf16": False,
    "use_cpu": True,
}
ONLINE = {"model_name_or_path": "@sft", "reward_model": "@rm", "max_new_tokens": 4}
STAGES = {
    "pt": {"stage": "pt", "dataset": "@text", "cutoff_len": 32, "val_size": 1},
    "sft": {},
    "rm": {"stage": "rm", "dataset": "@pairs"},
    "dpo": {"stage": "dpo", "dataset": "@pairs", "pref_ftx": 0.1},
    "kto": {"stage": "kto", "dataset": "@pairs"},
    "distill": {"stage": "distill", "teacher_model": "@sft", "eval_jackknife": True},
    "ppo": ONLINE | {"stage": "ppo", "ppo_buffer_size": 1, "ppo_epochs": 1},
    "grpo": ONLINE | {"stage": "grpo", "num_generations": 2, "grpo_kl_coef": 0.1},
    "rloo": ONLINE | {"stage": f"{ROOT}/examples/rloo.py:RLOO"},
    "focal": {"stage": f"{ROOT}/examples/focal_loss.py:Focal"},
}
FULL = {"finetuning_type": "full"}
CASES = {
    **{f"{name}-lora": flags for name, flags in STAGES.items()},
    **{f"{name}-full": flags | FULL for name, flags in STAGES.items()},
    "ppo-critic": STAGES["ppo"] | {"critic": "separate"},
    "ppo-classifier": STAGES["ppo"] | {"reward_model": "@classifier", "reward_label": 1},
    "distill-samples": STAGES["distill"] | {"distill_on": "samples", "max_new_tokens": 4},
    "generated-metrics": {"predict_with_generate": True, "max_new_tokens": 4},
    "smoothed-checkpointed": {"label_smoothing_factor": 0.1, "activation_checkpointing": True} | FULL,
    "sinks": {"model_name_or_path": "@sinks"} | FULL,
    "adapted-head": {"lora_target": "q_proj,lm_head"},
    "dpo-bf16": STAGES["dpo"] | BF16 | {"num_train_epochs": 2, "save_strategy": "steps"},
    "resumed": STAGES["rm"] | {"save_strategy": "steps", "save_steps": 1},
}
COVERING = [
    ("ddp", "rloo-lora", 2),
    ("zero2", "resumed", 4),
    ("zero3", "ppo-critic", 2),
    ("fsdp", "dpo-full", 2),
    ("fsdp", "distill-lora", 4),
]
RUNS = [
    pytest.param(engine, case, size, marks=[] if (engine, case, size) in COVERING else [pytest.mark.matrix])
    for engine in ENGINES
    for case in CASES
    for size in (2, 4)
]


@pytest.fixture(scope="module")
def job(tmp_path_factory, chat_model, sft_run, rm_run):
    folder = tmp_path_factory.mktemp("split")
    made = {
        "@sft": sft_run,
        "@rm": rm_run,
        "@chats": write_records(folder / "chats.jsonl", CHATS),
        "@pairs": write_records(folder / "pairs.jsonl", PAIRS),
        "@text": write_records(folder / "text.jsonl", [{"text": str(row)} for row in CHATS[:2]]),
        "@sinks": save_model(folder / "sinks", "gpt_oss"),
        "@classifier": save_classifier(folder / "classifier"),
    }

    def make(engine, case, size):
        flags = COMMON | {"model_name_or_path": chat_model, "dataset": "@chats"} | CASES[case]
        flags = {name: made.get(str(value), value) for name, value in flags.items()}
        flags |= {"output_dir": folder / f"{engine}-{case}-{size}", "cache_dir": folder / "cache"}
        if engine == "alone":
            return flags | {"per_device_train_batch_size": RANKS}
        split = {"per_device_train_batch_size": 1, "sequence_parallel_size": size, "micro_batch_tokens": 24}
        return flags | ENGINES[engine] | split

    return make


@pytest.fixture(scope="module")
def ranks(job, request, tmp_path_factory):
    """One launch runs all the selected tests of this file, and returns what each rank saw."""
    items = [item for item in request.session.items if item.originalname == "test_a_run_equals_one_process"]
    file, jobs = tmp_path_factory.mktemp("launch") / "jobs.json", []
    for item in items:
        flags = job(**item.callspec.params)
        if item.callspec.params["case"] == "resumed":  # its first step is not split
            jobs.append(flags | {"sequence_parallel_size": 1, "mishaps": {"crash_at": 2}})
        jobs.append(flags)
    file.write_text(json.dumps(jobs, default=str))
    done = finish(start("-m", "split_worker", file), seconds=300 + 30 * len(items))
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    return [json.loads(file.with_name(f"passes.rank{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.slow
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_has_the_loss_and_gradient_of_stock_transformers(name, ranks):
    for result in (rank[name] for rank in ranks):
        local_tokens, tokens = result["tokens"]
        assert local_tokens < tokens / RANKS + 2
        assert result["loss"] < 1e-5 and result["gradient"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "case", "size"), RUNS)
def test_a_run_equals_one_process(engine, case, size, job, ranks):
    split, alone = job(engine, case, size), job("alone", case, 1)
    assert "error" not in (seen := seen_by_worker(split))
    assert seen["steps"][0] == (2 if case == "resumed" else 1)
    assert all(set(rank["splits"][split["output_dir"].name]) == {size} for rank in ranks)
    if not alone["output_dir"].exists():
        llmtune.train(**alone)
    folders = split["output_dir"], alone["output_dir"]
    found, expected = (json.loads((run / "trainer_state.json").read_text())["log_history"] for run in folders)
    if "bf16" in case:
        assert curve(found, "margin")[0] == pytest.approx(0, abs=1e-4)  # the policy starts as its reference
        assert_same_in_bf16(*folders)
        return
    is_online = "reward_model" in alone
    for name in ("loss", "grad_norm", *(("reward", "kl", "eval_reward") if is_online else ("eval_loss",))):
        assert curve(found, name) == pytest.approx(curve(expected, name), abs=1e-4) != []
    torch.testing.assert_close(*map(saved_weights, folders), atol=1e-5, rtol=0)
    if "eval_jackknife" in alone:
        replicates = [json.loads((run / "eval_jackknife.json").read_text())["eval_loss"] for run in folders]
        assert replicates[0] == pytest.approx(replicates[1], abs=1e-4)
    if is_online:
        answers = [[line["answer"] for line in read_records(run / "rollouts.jsonl")] for run in folders]
        assert answers[0] == answers[1]


@pytest.mark.slow
def test_a_model_that_splitting_would_change_is_refused_or_stays_whole(ranks):
    for rank in ranks:
        assert "this llama model: split and whole sequences gave different results" in rank["mixing"]
        assert "its sequences cannot be packed" in rank["padded"]
        assert rank["frozen"] == [1, RANKS]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "needs a multiple of 2 processes, and this run has 1"),
        ({"packing": False}, "--packing false cannot go with --sequence_parallel_size"),
        ({"shift_attn": True}, "--shift_attn cannot go with"),
        ({"finetuning_type": "prefix"}, "--finetuning_type prefix cannot go with"),
        ({"finetuning_type": "hypernet"}, "--finetuning_type hypernet cannot go with"),
        ({"auto_find_batch_size": True}, "--auto_find_batch_size cannot go with"),
    ],
)
def test_a_setting_is_refused_by_name(flags, message, chat_model, chats, tmp_path):
    with pytest.raises(llmtune.UsageError, match=message):
        llmtune.train(model=chat_model, dataset=chats, output_dir=tmp_path, sequence_parallel_size=2, **flags)


def test_recurrent_layers_and_images_are_refused_without_weights(vision_model, chats, tmp_path):
    with pytest.raises(llmtune.UsageError, match="this lfm2 model: it has conv layers"):
        llmtune.check(model=save_model(tmp_path / "lfm2", "lfm2"), dataset=chats, sequence_parallel_size=2)
    records = write_records(tmp_path / "seen.jsonl", tiny_vision.with_files(tiny_vision.RECORDS, tmp_path))
    with pytest.raises(llmtune.UsageError, match="has images, which cannot go with --sequence_parallel_size"):
        llmtune.check(model=vision_model("llava"), dataset=records, sequence_parallel_size=2)
