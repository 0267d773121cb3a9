"""What `--fsdp_config` takes, and FSDP in a single process. The engine matrix has it on two."""

import json

import pytest

from llmtune.apps.cli.main import main
from processes import as_flags, run_jobs, seen_by_worker
from rounding import BF16, assert_same_in_bf16


def test_a_config_file_takes_effect_or_is_warned_of(settings, tmp_path, capsys, caplog):
    file = tmp_path / "fsdp.json"
    file.write_text(json.dumps({"fsdp_activation_checkpointing": True, "min_num_params": 9, "xla": False}))
    assert main(["check", *as_flags(settings(fsdp=True, fsdp_config=file))]) == 0
    assert "activation checkpointing" in capsys.readouterr().out
    assert "No effect in --fsdp_config: min_num_params." in caplog.text


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.matrix), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_one_process_in_bf16_equals_a_run_without_fsdp(device, settings, train, tmp_path):
    """Each run under FSDP also crashes once, and resumes."""
    flags = BF16 | {"use_cpu": device == "cpu", "val_size": 2, "num_train_epochs": 3, "logging_steps": 1}
    cases = [("lora", None), ("full", None), ("full", {"cpu_offload": True})]
    jobs = [
        settings(finetuning_type=method, fsdp=True, fsdp_config=config, cache_dir=tmp_path, **flags)
        for method, config in cases
    ]
    twice = [attempt for job in jobs for attempt in (job | {"mishaps": {"crash_at": 4}}, job)]
    done = run_jobs(twice, tmp_path, ranks=1, launched=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    for job in jobs:
        seen = seen_by_worker(job)
        assert "error" not in seen and seen["dtensors"] and seen["steps"] == [4, 5, 6]
        plain = train(finetuning_type=job["finetuning_type"], **flags)
        assert_same_in_bf16(job["output_dir"], plain.output_dir)
