"""DeepSpeed in one process on a GPU, where Liger's kernels meet its hooks."""

import json

import pytest

from processes import run_jobs, seen_by_worker
from reference import curve
from rounding import BF16, TOLERANCE


def logged(job, name):
    return curve(json.loads((job["output_dir"] / "trainer_state.json").read_text())["log_history"], name)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.matrix), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_zero_in_bf16_equals_a_plain_run(device, settings, train, rm_run, tmp_path):
    pytest.importorskip("deepspeed")
    flags = BF16 | {
        "use_cpu": device == "cpu",
        "num_train_epochs": 3,
        "logging_steps": 1,
        "cache_dir": tmp_path,
    }
    cases = [("lora", "zero2"), ("lora", "zero3"), ("full", "zero3")]
    jobs = [settings(finetuning_type=method, deepspeed=engine, **flags) for method, engine in cases]
    ppo = settings(
        stage="ppo", reward_model=rm_run, max_new_tokens=20, max_steps=2, deepspeed="zero3", **flags
    )
    done = run_jobs([*jobs, ppo], tmp_path, ranks=1, launched=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    assert (
        done.stdout.count("Liger's") == (4 if device == "cuda" else 0)
        and "Not using" not in done.stdout + done.stderr
    )
    assert not any("error" in seen_by_worker(job) for job in (*jobs, ppo))
    assert logged(ppo, "kl")[0] == 0
    for job in jobs:
        plain = train(finetuning_type=job["finetuning_type"], **flags)
        for name in ("loss", "grad_norm"):
            assert logged(job, name) == pytest.approx(curve(plain.history, name), rel=TOLERANCE)
