"""Works out how many checkpoints the disk has room for."""

import shutil
from pathlib import Path

from torch import nn

from llmtune.core.file_names import RESULTS
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import size_of
from llmtune.errors import UsageError
from llmtune.models.weights import saved_parameters
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.store import checkpoints
from llmtune.training.launch import Launch

_KEPT_BY_DEFAULT = 2  # so that one is left if the newest is damaged
_SHARE_OF_ROOM = 0.5


def require_room(run: Path, model: ModelWrapper, launch: Launch) -> None:
    """A checkpoint is removed only once the next is whole, so the disk must hold two."""
    args, weights = launch.args, saved_parameters(model)
    if not args.should_save:
        return
    size = sum(size_of(weight) * weight.element_size() for weight in weights)
    if not (args.save_only_model or args.save_strategy == "no"):
        state = sum(
            size_of(weight) * _state_bytes(weight, launch) for weight in weights if weight.requires_grad
        )
        size += round(state * _share_of_node(launch))
    count = 1 if args.save_strategy == "no" else 3 if args.metric_for_best_model else 2  # the best one stays
    if count * size > (room := _room(run)):
        needs = "its weights" if count == 1 else f"{count} checkpoints"
        raise UsageError(
            f"The run needs room for {needs} of {size / 1e9:.3g} GB, and the disk of {run} has "
            f"{room / 1e9:.3g} GB. Choose another --output_dir, or save less with --save_only_model or "
            "--save_strategy no."
        )


def checkpoints_to_keep(run: Path, launch: Launch) -> int:
    """Returns the limit, or 0 for none. Without a flag, it follows the size of the newest checkpoint."""
    if (limit := launch.args.save_total_limit) is not None:
        return limit
    size = checkpoints.complete_checkpoints(run)[-1].size
    fitting = max(int(_SHARE_OF_ROOM * _room(run) / size), 1)
    is_scheduled = launch.config.trainer.keys() & {"save_steps", "save_strategy"}  # so each one is wanted
    return fitting if is_scheduled else min(fitting, _KEPT_BY_DEFAULT)


def _room(run: Path) -> int:
    """Counts the free bytes, and those of the run's checkpoints, which later ones may replace."""
    # A finished run stays until its replacement has saved.
    replaceable = [] if (run / RESULTS).exists() else checkpoints.complete_checkpoints(run)
    return shutil.disk_usage(run).free + sum(checkpoint.size for checkpoint in replaceable)


def _share_of_node(launch: Launch) -> float:
    """A node with a disk of its own saves only the shards of its ranks."""
    if not (launch.sharding and launch.args.save_on_each_node):
        return 1
    return mesh.local_size * (launch.placement.fsdp.replicas if launch.placement.fsdp else 1) / mesh.size


def _state_bytes(weight: nn.Parameter, launch: Launch) -> int:
    """Counts what resuming needs for each trained number. An optimizer of unknown size counts as nothing."""
    if launch.zero:  # a master copy and Adam's moments, all in fp32
        return 12
    moments = 2 if launch.args.optim.value.startswith("adamw_torch") and "bit" not in launch.args.optim else 0
    return weight.element_size() * (moments + bool(launch.sharding))
