"""Saves and restores what an engine holds: the optimizer, the scheduler and any shards of the weights."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from llmtune.core import digests
from llmtune.core.upgrade.checkpoints import load_fsdp_optimizer_state, load_fsdp_weights
from llmtune.distributed.engine import Engine
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import local_shard

SaveFile = Callable[[Any, Path | str], None]  # in the place of torch.save

# These are the names that transformers' Trainer gives its files.
OPTIMIZER, SCHEDULER, SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"


def save(engine: Engine[Any], folder: Path) -> dict[str, str]:
    """Every rank saves its part of what resuming needs, and returns the digests of its large files."""
    args, written = engine.args, {}

    def save_file(state: Any, path: Path | str) -> None:
        name = Path(path).relative_to(folder).as_posix()
        written[name] = digests.while_writing(folder / name, partial(torch.save, state))

    if args.deepspeed:
        _save_zero(engine, folder, save_file)
    elif args.fsdp:
        _save_fsdp(engine, folder, save_file)
    elif args.should_save:
        save_file(engine.optimizer.state_dict(), folder / OPTIMIZER)
    if args.should_save:
        torch.save(engine.scheduler.state_dict(), folder / SCHEDULER)
        if engine.accelerator.scaler:
            torch.save(engine.accelerator.scaler.state_dict(), folder / SCALER)
    return written


def load(engine: Engine[Any], folder: Path) -> None:
    if engine.args.fsdp:
        _load_fsdp_optimizer(engine, folder)
    elif not engine.args.deepspeed:  # whose optimizer's state comes with the shards
        _load_optimizer(engine, folder)
    for name, part in ((SCHEDULER, engine.scheduler), (SCALER, engine.accelerator.scaler)):
        if (folder / name).is_file():  # DeepSpeed keeps its own scheduler among its files
            part.load_state_dict(read(folder / name))


def load_shards(engine: Engine[Any], folder: Path) -> None:
    """Restores the weights of a sharded engine, from the files that `save` wrote."""
    if engine.args.deepspeed:
        deepspeed_load_checkpoint(engine.wrapped, str(folder), load_module_strict=False)  # none is frozen
    elif (file := _rank_file(folder, "weights")).is_file():
        saved = read(file)
        for name, shard in _trained_shards(engine).items():
            shard.copy_(saved[name])
    else:
        load_fsdp_weights(folder, engine.accelerator, engine.model)


def read(path: Path, device: torch.device | str = "cpu") -> Any:
    return torch.load(path, map_location=device, weights_only=True)


def _load_optimizer(engine: Engine[Any], folder: Path) -> None:
    # Several ranks' copies may not fit in one host's memory, and one process may span several devices.
    device = engine.args.device if mesh.size > 1 and engine.args.device.type != "cpu" else "cpu"
    with torch.serialization.safe_globals(_projectors()):
        engine.optimizer.load_state_dict(read(folder / OPTIMIZER, device))
    for weight, state in engine.optimizer.state.items():
        if projector := state.get("projector"):  # torch moves only the tensors that it can see
            projector.ortho_matrix = send_to_device(projector.ortho_matrix, weight.device)


def _projectors() -> list[Any]:
    """Lists the classes that GaLore and APOLLO keep in their state, if they are in use."""
    modules = [
        module
        for name, module in sys.modules.copy().items()
        if name.startswith(("galore_torch.", "apollo_torch."))
    ]
    return [
        member for module in modules for name, member in vars(module).items() if name.endswith("Projector")
    ]


def _save_zero(engine: Engine[Any], folder: Path, save_file: SaveFile) -> None:
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    if type(writer := engine.wrapped.checkpoint_engine) is TorchCheckpointEngine:  # a JSON may name another
        writer.save = lambda state_dict, path: save_file(state_dict, path)
    engine.wrapped.save_checkpoint(str(folder), exclude_frozen_parameters=True)


def _save_fsdp(engine: Engine[Any], folder: Path, save_file: SaveFile) -> None:
    """Each rank saves its share of the trained weights and of the optimizer's state.

    accelerate's files would hold every frozen weight too, and would not load if a weight had no gradient.
    """
    saved = engine.optimizer.state_dict()
    state = {number: _local(moments) for number, moments in saved["state"].items()}
    save_file(_trained_shards(engine), _rank_file(folder, "weights"))
    save_file(saved | {"state": state}, _rank_file(folder, "optimizer"))


def _load_fsdp_optimizer(engine: Engine[Any], folder: Path) -> None:
    if not (file := _rank_file(folder, "optimizer")).is_file():
        load_fsdp_optimizer_state(folder, engine.accelerator, engine.optimizer, engine.model)
        return
    saved = read(file)
    weights = [weight for group in engine.optimizer.param_groups for weight in group["params"]]
    for number, state in saved["state"].items():
        # All but the count of steps is sharded like the weight.
        moments = {name: torch.empty_like(weights[number]) for name in state if name != "step"}
        for name, shard in _local(moments).items():
            shard.copy_(state[name])
        state |= moments
    engine.optimizer.load_state_dict(saved)


def _trained_shards(engine: Engine[Any]) -> dict[str, Tensor]:
    named = engine.model.named_parameters()
    return _local({name: weight.detach() for name, weight in named if weight.requires_grad})


def _local(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: local_shard(tensor) for name, tensor in tensors.items()}


def _rank_file(folder: Path, part: str) -> Path:
    return folder / f"fsdp_{part}_rank{mesh.rank}.pt"
