"""Saves and restores what an engine holds: the optimizer, the scheduler and any shards of the weights."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device

from llmtune.core import digests
from llmtune.distributed.engine import Engine
from llmtune.distributed.mesh import mesh
from llmtune.training.checkpoint import fsdp_state, zero_state

# These are the names that transformers' Trainer gives its files.
OPTIMIZER, SCHEDULER, SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"


def save(engine: Engine[Any], folder: Path) -> dict[str, str]:
    """Every rank saves its part of what resuming needs, and returns the digests of its large files."""
    args, files = engine.args, {}
    written = fsdp_state.save(engine, folder) if args.fsdp else {}
    if args.deepspeed:
        files = zero_state.collect_files(engine.wrapped, folder, args.should_save)
    elif args.should_save and not args.fsdp:
        files = {folder / OPTIMIZER: engine.optimizer.state_dict()}
    for path, state in files.items():
        written[path.relative_to(folder).as_posix()] = digests.while_writing(path, partial(torch.save, state))
    if args.should_save:
        torch.save(engine.scheduler.state_dict(), folder / SCHEDULER)
        if engine.accelerator.scaler:
            torch.save(engine.accelerator.scaler.state_dict(), folder / SCALER)
    return written


def load(engine: Engine[Any], folder: Path) -> None:
    if engine.args.fsdp:
        fsdp_state.load_optimizer(engine, folder)
    elif not engine.args.deepspeed:  # whose optimizer's state comes with the shards
        _load_optimizer(engine, folder)
    for name, part in ((SCHEDULER, engine.scheduler), (SCALER, engine.accelerator.scaler)):
        if (folder / name).is_file():  # DeepSpeed keeps its own scheduler among its files
            part.load_state_dict(read(folder / name))


def load_shards(engine: Engine[Any], folder: Path) -> None:
    """Restores the weights of a sharded engine, from the files that `save` wrote."""
    if engine.args.deepspeed:
        zero_state.load(engine.wrapped, folder)
    else:
        fsdp_state.load_weights(engine, folder)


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
