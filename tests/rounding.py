"""Compares two runs that differ only in how bf16 rounds."""

import json

import pytest
import torch

from reference import curve, saved_weights

# Unlike Adam's, an update of unclipped SGD is as wrong as the gradient is.
BF16 = {"bf16": True, "optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "save_steps": 3}
# bf16 keeps 8 bits, and rounding makes up to 3% of an update here. A lost row or a wrong scale is far more.
TOLERANCE = 0.06


def assert_same_in_bf16(run, other):
    """Also compares the update after step 3, which weights saved in 16 bits would drown."""
    logs = [json.loads((folder / "trainer_state.json").read_text())["log_history"] for folder in (run, other)]
    for name, tolerance in (("loss", 0.01), ("eval_loss", 0.01), ("grad_norm", TOLERANCE)):
        assert curve(logs[0], name) == pytest.approx(curve(logs[1], name), rel=tolerance) != []
    types = [
        {name: weight.dtype for name, weight in saved_weights(folder).items()} for folder in (run, other)
    ]
    assert types[0] == types[1] and torch.float32 in types[0].values()
    update, expected = (_flat(folder) - _flat(folder / "checkpoint-3") for folder in (run, other))
    assert (update - expected).norm() < TOLERANCE * expected.norm()


def _flat(run):
    return torch.cat([weight.flatten().float() for _, weight in sorted(saved_weights(run).items())])
