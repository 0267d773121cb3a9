"""What `--fsdp_config` takes, and FSDP on one process and on four. The engine matrix has it on two."""

import json

import pytest
import torch

from llmtune.apps.cli.main import main
from llmtune.distributed.fsdp_config import with_fsdp
from processes import as_flags, run_jobs, seen_by_worker
from reference import curve, saved_weights
from rounding import BF16, assert_same_in_bf16
from tiny import PAIRS, write_records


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
    jobs.append(settings(quantization_bit=4, fsdp=True, cache_dir=tmp_path, **flags))
    twice = [attempt for job in jobs for attempt in (job | {"mishaps": {"crash_at": 4}}, job)]
    done = run_jobs(twice, tmp_path, ranks=1, launched=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    for job in jobs:
        seen = seen_by_worker(job)
        assert "error" not in seen and seen["dtensors"] and seen["steps"] == [4, 5, 6]
        plain = train(
            **{name: job[name] for name in job.keys() & {"finetuning_type", "quantization_bit"}}, **flags
        )
        assert_same_in_bf16(job["output_dir"], plain.output_dir)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"fsdp": "shard_grad_op offload auto_wrap"}, {"reshard_after_forward": False, "cpu_offload": True}),
        ({"fsdp": True, "fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD"}}, {"hybrid_shard": True}),
        ({"fsdp": "full_shard", "fsdp_config": {"cpu_ram_efficient_loading": True}}, None),
    ],
)
def test_the_spellings_of_other_tools_take_effect(flags, expected, caplog):
    assert with_fsdp(flags).get("fsdp_config") == expected
    assert not caplog.text


@pytest.mark.matrix
def test_two_nodes_that_each_shard_a_replica_equal_one_process(settings, train, tmp_path):
    """Three examples leave a rank with nothing to score, and a rank of 3 leaves one no row of LoRA's A."""
    pairs = write_records(tmp_path / "pairs.jsonl", PAIRS + PAIRS[:2])
    flags = {"stage": "dpo", "dataset": pairs, "val_size": 3, "logging_steps": 1, "adam_epsilon": 1e-4}
    cases = [
        ("hybrid_shard", {"finetuning_type": "full"}),
        ("hybrid_shard", {"quantization_bit": 4}),
        ("full_shard", {"lora_rank": 3}),
    ]
    nodes = {"environment": {"LOCAL_WORLD_SIZE": "2"}}
    jobs = [
        settings(fsdp=words, per_device_train_batch_size=1, cache_dir=tmp_path, **flags, **tuning)
        for words, tuning in cases
    ]
    done = run_jobs([job | {"mishaps": nodes} for job in jobs], tmp_path, ranks=4)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    for job, (words, tuning) in zip(jobs, cases, strict=True):
        share = seen_by_worker(job)["share_of_weights"]
        assert share == pytest.approx(0.5 if words == "hybrid_shard" else 0.25, abs=0.02)
        alone = train(per_device_train_batch_size=4, **flags, **tuning)
        history = json.loads((job["output_dir"] / "trainer_state.json").read_text())["log_history"]
        for name in ("loss", "grad_norm", "eval_loss"):
            assert curve(history, name) == pytest.approx(curve(alone.history, name), abs=1e-4) != []
        weights = saved_weights(job["output_dir"]), saved_weights(alone.output_dir)
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
