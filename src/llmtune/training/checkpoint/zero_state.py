"""Saves DeepSpeed's checkpoint, and loads it on any number of processes and under any stage of ZeRO."""

from pathlib import Path
from typing import Any

import torch

from llmtune.distributed.mesh import mesh
from llmtune.training.checkpoint.errors import lacking_shard, needing_same_count
from llmtune.training.checkpoint.zero_shards import Shard, is_elementwise, reshard


def collect_files(engine: Any, folder: Path, is_writer: bool) -> dict[Path, Any]:
    """Returns what this rank is to write. DeepSpeed would write between barriers, which time out."""
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    files: dict[Path, Any] = {}
    if type(writer := engine.checkpoint_engine) is TorchCheckpointEngine:  # a JSON may name another
        writer.save = lambda state_dict, path: files.update({Path(path): state_dict})
    engine.save_non_zero_checkpoint |= is_writer  # each file system needs the scheduler and the counters
    engine.save_checkpoint(str(folder), exclude_frozen_parameters=True)
    for state in files.values():
        if "module" in state and engine.zero_optimization():  # the fp32 shards have the weights already
            state["module"] = _buffers(state)
    return files


def load(engine: Any, folder: Path) -> None:
    """Restores the weights, the optimizer and the scheduler. Every rank must call this."""
    (files,) = folder.glob("global_step*")
    stage, common = engine.zero_optimization_stage(), _read(min(files.glob("*_model_states.pt")), mmap=True)
    if not stage or engine.zero_nvme_offload_optimizer() or engine.zero_elastic_checkpoint():
        if stage and common["dp_world_size"] != mesh.size:
            raise needing_same_count(folder, common["dp_world_size"], "NVMe offload or elastic_checkpoint")
        engine.load_checkpoint(str(folder), files.name, load_module_strict=False)  # none is frozen
    else:
        _load_optimizer(engine, files, common)
        engine.module.load_state_dict(_buffers(common), strict=False)
        for counter in ("global_steps", "global_samples", "skipped_steps"):
            setattr(engine, counter, common[counter])
        if engine.lr_scheduler:
            engine.lr_scheduler.load_state_dict(common["lr_scheduler"])
    if stage in (1, 2):
        engine.optimizer.update_lp_params()


def _load_optimizer(engine: Any, files: Path, common: dict[str, Any]) -> None:
    optimizer, count, shapes = engine.optimizer, common["dp_world_size"], []
    if is_zero3 := engine.zero_optimization_partition_weights():
        optimizer.checkpoint_event_prologue()
        groups = optimizer.fp16_groups
        shapes = [{engine.param_names[weight]: weight.ds_shape for weight in group} for group in groups]
    live = Shard(optimizer.state_dict(), shapes, mesh.rank, mesh.size)
    layout = mesh.gather(lambda: live.fragments)
    state: dict[str, Any] = {}

    def saved_shard(rank: int, mmap: bool) -> Shard:
        if not (file := next(files.glob(f"*zero_pp_rank_{rank}_*_optim_states.pt"), None)):
            raise lacking_shard(files.parent)
        return Shard(_read(file, mmap)["optimizer_state_dict"], common["param_shapes"], rank, count)

    def read_state() -> None:
        if count == mesh.size and (shard := saved_shard(mesh.rank, mmap=False)).fits(live):
            state.update(shard.state)  # and no other rank's file need be here
            return
        saved = [saved_shard(rank, mmap=True) for rank in range(count)]
        if not all(map(is_elementwise, saved)):
            raise needing_same_count(files.parent, count, "a quantized --optim")
        # The state of ZeRO-1 and ZeRO-2 has its weights without their padding.
        flats = live.weights if is_zero3 else [group["params"][0] for group in optimizer.param_groups]
        state.update(reshard(saved, live, flats, layout[: mesh.rank]))

    mesh.gather_without_limit(read_state)
    optimizer.load_state_dict([state] * mesh.size, load_from_fp32_weights=True)  # it takes this rank's
    if is_zero3:
        optimizer.checkpoint_event_epilogue()


def _buffers(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state["module"].items() if name in state["buffer_names"]}


def _read(file: Path, mmap: bool) -> dict[str, Any]:
    return torch.load(file, "cpu", mmap=mmap, weights_only=False)  # DeepSpeed pickles its own classes
