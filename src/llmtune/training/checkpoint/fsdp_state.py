"""Saves FSDP's trained weights and moments as a distributed checkpoint, which loads on any ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from llmtune.core import digests
from llmtune.core.upgrade import fsdp as released
from llmtune.distributed.engine import Engine
from llmtune.training.checkpoint.errors import lacking_shard

_SHARDS = "fsdp"
# The optimizer's `state_dict`, in which each sharded tensor is replaced by its key among the shards.
_OUTLINE = "fsdp/optimizer.pt"


def save(engine: Engine[Any], folder: Path) -> dict[str, str]:
    """Returns the digests of the shards that this rank wrote."""
    tensors, outline = _trained(engine), engine.optimizer.state_dict()
    names, weights = _names_by_number(engine), list(tensors.values())
    outline["state"] = {number: dict(state) for number, state in outline["state"].items()}
    for number, state in outline["state"].items():
        for moment, value in state.items():
            if isinstance(value, DTensor):
                state[moment] = key = f"{names[number]}/{moment}"
                tensors[key] = value
    # A shard is written by only one of its replicas in the group, so each file system needs its own group.
    device_mesh = next(weight.device_mesh for weight in weights if isinstance(weight, DTensor))
    group = device_mesh.get_group(device_mesh.ndim - 1) if engine.args.save_on_each_node else None
    with _raising_cause():
        dcp.save(tensors, checkpoint_id=folder / _SHARDS, process_group=group)
    # Only the group's first rank has written this. What torch 2.11 returns of it lacks the files' names.
    metadata_file = folder / _SHARDS / ".metadata"
    metadata = [metadata_file.read_bytes() if torch.distributed.get_rank(group) == 0 else b""]
    torch.distributed.broadcast_object_list(metadata, group=group, group_src=0)
    if engine.args.should_save:
        torch.save(outline, folder / _OUTLINE)
        metadata_file.write_bytes(metadata[0])
    files = sorted(folder.glob(f"{_SHARDS}/__{torch.distributed.get_rank(group)}_*"))
    return dict(zip((f"{_SHARDS}/{file.name}" for file in files), digests.of_files(files), strict=True))


def load_weights(engine: Engine[Any], folder: Path) -> None:
    if (folder / _SHARDS).is_dir():
        _fill(_trained(engine), folder)
    else:
        released.load_weights(folder, _trained(engine))


def load_optimizer(engine: Engine[Any], folder: Path) -> None:
    if not (folder / _SHARDS).is_dir():
        released.load_optimizer(folder, engine.model, engine.optimizer.optimizer)
        return
    outline, weights = torch.load(folder / _OUTLINE, "cpu", weights_only=True), _trained(engine)
    tensors = {}
    for state in outline["state"].values():
        for moment, key in state.items():
            if isinstance(key, str):
                state[moment] = tensors[key] = torch.empty_like(weights[key.rpartition("/")[0]])
    _fill(tensors, folder)
    engine.optimizer.load_state_dict(outline)


def _fill(tensors: Mapping[str, Tensor], folder: Path) -> None:
    try:
        with _raising_cause():
            dcp.load(dict(tensors), checkpoint_id=folder / _SHARDS)
    except FileNotFoundError:
        raise lacking_shard(folder) from None


@contextmanager
def _raising_cause() -> Iterator[None]:
    """torch raises one error on every rank, and wraps in it what has failed on each."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error


def _trained(engine: Engine[Any]) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in engine.model.named_parameters() if weight.requires_grad}


def _names_by_number(engine: Engine[Any]) -> list[str]:
    names = {weight: name for name, weight in engine.model.named_parameters()}
    return [names[weight] for group in engine.optimizer.param_groups for weight in group["params"]]
