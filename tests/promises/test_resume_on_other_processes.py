"""Promise 4 on other GPUs: each run goes from two processes to three, and then to one."""

import json
from pathlib import Path

import pytest
import torch

import llmtune
from forking import forks, printed
from reference import curve, saved_weights
from rounding import BF16
from tiny import CHATS, PAIRS, ROOT, read_records, save_model, write_records

pytestmark = pytest.mark.slow

# Small groups give ZeRO-3 several flat tensors, whose bounds move with the number of processes.
ZERO3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "sub_group_size": 3000}}
OWN_OPTIMIZER = {
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
}
FP32_SUMS = {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}
# An engine's flags on two, three and one process.
ENGINES = {
    "ddp": [{}] * 3,
    **{name: [{"deepspeed": name}] * 3 for name in ("zero1", "zero2", "zero2-offload", "zero3-offload")},
    "zero3": [{"deepspeed": ZERO3}] * 3,
    "zero2-3-1": [{"deepspeed": spec} for spec in ("zero2", ZERO3, "zero1")],
    "own-optimizer": [{"deepspeed": OWN_OPTIMIZER}] * 3,
    "fp32-sums": [{"deepspeed": FP32_SUMS}] * 3,
    "zero0": [{"deepspeed": {"zero_optimization": {"stage": 0}}}] * 3,
    "fsdp": [{"fsdp": True}] * 3,
}
# The checkpoints of steps 3 and 5 are inside an epoch, and inside any rollout.
COMMON = {"max_steps": 7, "save_steps": 1, "logging_steps": 1, "bf16": False, "use_cpu": True}
COMMON |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4}  # or Adam blows up rounding
ONLINE = {"reward_function": f"{ROOT}/tests/first_token.py:reward", "max_new_tokens": 4}
FULL = {"finetuning_type": "full"}
CASES = {
    "pt": {"stage": "pt", "dataset": [{"text": str(chat)} for chat in CHATS], "cutoff_len": 32, **FULL},
    "sft": {"train_sampling_strategy": "group_by_length", "loraplus_lr_ratio": 4},
    "rm": {"stage": "rm", "dataset": PAIRS, **FULL},
    "dpo": {"stage": "dpo", "dataset": PAIRS, "weight_decay": 0.1, **FULL},
    "kto": {"stage": "kto", "dataset": PAIRS},
    "distill": {"stage": "distill", "teacher_model": "@sft"},
    "ppo": {
        "stage": "ppo",
        "reward_model": "@rm",
        "max_new_tokens": 4,
        "ppo_buffer_size": 2,
        "ppo_target": 1,
    },
    "grpo": {"stage": "grpo", **ONLINE, "num_generations": 2, "grpo_epochs": 2, "grpo_kl_coef": 0.1},
    "streaming": {"streaming": True, "buffer_size": 3},
    "weighted-stream": {
        "dataset": "@sets",
        "streaming": True,
        "buffer_size": 3,
        "interleave_probs": "1,2",
        "interleave_by": "tokens",
        "val_size": 2,
    },
    "experts": {"model_name_or_path": "@experts", **FULL},
    "best": {"val_size": 2, "load_best_model_at_end": True, "greater_is_better": True, **FULL},
    "bf16": BF16 | FULL | {"save_steps": 1, "val_size": 2},
}
COVERING = [("zero2-3-1", "ppo"), ("fsdp", "rm"), ("ddp", "weighted-stream")]
MATRIX = [
    *((engine, case) for engine in ("zero2", "zero3", "fsdp") for case in CASES),
    *((engine, "rm") for engine in ENGINES if engine != "fp32-sums"),
    *(("ddp", "ppo"), ("zero1", "grpo"), ("fp32-sums", "bf16")),
]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, chat_model, sft_run, rm_run):
    """Three launches run all the selected tests. Returns the settings of each."""
    folder = tmp_path_factory.mktemp("resized")
    made = {"@sft": sft_run, "@rm": rm_run, "@experts": save_model(folder / "experts", "qwen3_moe")}
    shared = COMMON | {
        "model_name_or_path": chat_model,
        "per_device_train_batch_size": 2,
        "cache_dir": folder,
    }
    shared["dataset"] = write_records(folder / "chats.jsonl", CHATS + CHATS[:3])
    made["@sets"] = [shared["dataset"], write_records(folder / "few.jsonl", CHATS[4:])]
    jobs = {}
    for item in request.session.items:
        if item.module is request.module and "runs" in item.fixturenames:
            engine, case = item.callspec.params.values()
            flags = {name: made.get(str(value), value) for name, value in CASES[case].items()}
            jobs[engine, case] = shared | flags | {"output_dir": folder / f"{engine}-{case}"}
    with forks() as server:
        for launch, (ranks, crash_at) in enumerate([(2, 4), (3, 6), (1, None)]):
            batch = [
                job | ENGINES[engine][launch] | {"crash_at": crash_at} for (engine, _), job in jobs.items()
            ]
            pids = server.start("in_rank:train_each", batch, logs := folder / f"logs{launch}", ranks)
            statuses = server.wait(pids, seconds=120 + 20 * len(jobs))
            assert statuses == [0] * ranks, [log[-5000:] for log in printed(logs)]
    return jobs


def history(run):
    return json.loads((run / "trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize(
    ("engine", "case"),
    [
        pytest.param(*pair, marks=[] if pair in COVERING else [pytest.mark.matrix])
        for pair in dict.fromkeys(COVERING + MATRIX)
    ],
)
def test_the_same_flags_end_on_the_weights_of_one_unbroken_process(engine, case, runs):
    job = runs[engine, case]
    resumed, unbroken = job["output_dir"], job["output_dir"].with_name(f"unbroken-{case}")
    assert read_records(Path(f"{resumed}.rank0")) == [[1, 2, 3, 4], [4, 5, 6], [6, 7]]
    if not unbroken.exists():
        llmtune.train(**job | {"output_dir": unbroken, "per_device_train_batch_size": 4})
    if case == "bf16":  # ZeRO saves such weights in 16 bits, which drowns the updates
        for name, tolerance in (("loss", 0.002), ("grad_norm", 0.02)):
            assert curve(history(resumed), name) == pytest.approx(curve(history(unbroken), name), tolerance)
        return
    norm = [] if engine == "zero0" else ["grad_norm"]  # which DeepSpeed does not report without ZeRO
    for name in ("loss", "learning_rate", "reward", "kl", "eval_loss", *norm):
        assert curve(history(resumed), name) == pytest.approx(curve(history(unbroken), name), abs=1e-4)
    torch.testing.assert_close(saved_weights(resumed), saved_weights(unbroken), atol=1e-5, rtol=0)


@pytest.mark.matrix
def test_a_quantized_optimizer_is_refused_on_other_processes_and_resumes_on_the_same(settings, tmp_path):
    job = settings(deepspeed="zero2", optim="adamw_bnb_8bit", cache_dir=tmp_path, **COMMON | FULL)
    with forks() as server:
        for launch, (ranks, crash_at) in enumerate([(2, 7), (1, None), (2, None)]):
            logs = tmp_path / f"logs{launch}"
            pids = server.start("in_rank:train_each", [job | {"crash_at": crash_at}], logs, ranks)
            assert server.wait(pids) == [0] * ranks, printed(logs)
    _, refusal, steps = read_records(Path(f"{job['output_dir']}.rank0"))
    assert "a quantized --optim" in refusal and "on 2 processes" in refusal and steps == [7]
