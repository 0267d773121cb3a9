"""A real GPU, whose allocator is capped below what the chosen rows need."""

import gc

import pytest
import torch

from llmtune.training.memory import deployment
from reference import curve
from tiny import chat, save_model

pytestmark = pytest.mark.cuda
WIDE = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 16, "initializer_range": 0.02}


@pytest.fixture
def capped(monkeypatch):
    """The plan is not told of the cap, as it is not of another program on the GPU."""
    total = torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(deployment, "device_memory", lambda device: total)

    def cap(room):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("records", "length", "notice"),
    [(16, 500, "--micro_batch_tokens goes from"), (1, 2000, "It now has activation checkpointing")],
)
def test_the_step_is_repeated_with_less(records, length, notice, capped, train, tmp_path, caplog):
    flags = {
        "model_name_or_path": save_model(tmp_path / "wide", **WIDE),
        "dataset": [chat(f"{number}?", "~" * length) for number in range(records)],
        "per_device_train_batch_size": records,
        "num_train_epochs": 2,
        "learning_rate": 1e-4,
        "logging_steps": 1,
        "bf16": True,
        "use_cpu": False,
    }
    roomy = train(**flags).history
    capped(1e9)
    tight = train(**flags).history
    assert notice in caplog.text
    for name in ("loss", "grad_norm"):
        assert curve(tight, name) == pytest.approx(curve(roomy, name), rel=0.02)
