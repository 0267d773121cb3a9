"""Loads FSDP's files of versions 1 and 2 into sharded weights, on any number of processes.

Version 1 left them to accelerate, which wrote whole tensors or a distributed checkpoint. In version 2, each
rank wrote its rows of every tensor.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, distributed, nn
from torch.distributed.checkpoint import state_dict
from torch.optim import Optimizer

from llmtune.errors import UsageError


def load_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    if (shards := folder / "pytorch_model_fsdp_0").is_dir():
        dcp.load({"model": dict(weights)}, checkpoint_id=shards)
        return
    by_rank = _by_rank(folder, "weights") or {0: _read(folder / "pytorch_model_fsdp.bin")}
    for name, weight in weights.items():
        _fill(weight, {rank: saved[name] for rank, saved in by_rank.items()})


def load_optimizer(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    if (shards := folder / "optimizer_0").is_dir():
        saved: Any = {"optimizer": state_dict.get_optimizer_state_dict(model, optimizer)}
        dcp.load(saved, checkpoint_id=shards)
        state_dict.set_optimizer_state_dict(model, optimizer, saved["optimizer"])
        return
    by_rank = _by_rank(folder, "optimizer") or {0: _read(folder / "optimizer.bin")}
    first = next(iter(by_rank.values()))
    # Version 1 knows a weight by its name, and version 2 by its number.
    keys = [key for group in first["param_groups"] for key in group["params"]]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state: dict[Any, dict[str, Tensor]] = {}
    for key, weight in zip(keys, weights, strict=True):
        for name, value in first["state"].get(key, {}).items():
            parts = {rank: saved["state"][key][name] for rank, saved in by_rank.items()}
            value = value.clone() if name == "step" else _fill(torch.empty_like(weight), parts)
            state.setdefault(key, {})[name] = value
    optimizer.load_state_dict({"state": state, "param_groups": first["param_groups"]})


def _fill(tensor: Any, rows_by_rank: Mapping[int, Tensor]) -> Tensor:
    """A node that saved on its own disk has only the rows of its ranks."""
    rows, axis = rows_by_rank.get(distributed.get_rank()), tensor.device_mesh.ndim - 1
    if sum(map(len, rows_by_rank.values())) == len(tensor):
        size = math.ceil(len(tensor) / tensor.device_mesh.size(axis))
        rows = torch.cat(list(rows_by_rank.values()))[size * tensor.device_mesh.get_local_rank(axis) :][:size]
    if rows is None or rows.shape != tensor.to_local().shape:
        raise UsageError("The checkpoint's shards are spread over nodes. Resume it on the same processes.")
    tensor.to_local().copy_(rows)
    return tensor


def _by_rank(folder: Path, part: str) -> dict[int, Any]:
    files = {int(file.stem.rpartition("rank")[2]): file for file in folder.glob(f"fsdp_{part}_rank*.pt")}
    return {rank: _read(files[rank]) for rank in sorted(files)}


def _read(file: Path) -> Any:
    return torch.load(file, "cpu", mmap=True, weights_only=True)
