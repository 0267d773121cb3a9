"""What the trainer does differently under FSDP2."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from llmtune.distributed import ranks
from llmtune.distributed.sharding import reshard
from llmtune.models.modules import decoder_layers
from llmtune.models.placement import cast
from llmtune.models.scorer import Scorer


def shard(scorer: Scorer, frozen: Sequence[nn.Module], plugin: FullyShardedDataParallelPlugin) -> None:
    """Makes one unit of each decoder layer, and one of all the rest. accelerate then leaves the model alone.

    Its own division would part the embeddings from a tied head once peft has wrapped them.
    """
    device, compute = scorer.placement.device, scorer.placement.precision.compute
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (ranks.count(),)),
        # Gradients are summed over ranks in fp32. Inputs are left to autocast, as they are without FSDP.
        "mp_policy": MixedPrecisionPolicy(compute, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "ignored_params": set(filter(_is_quantized, scorer.parameters())),
    }
    if plugin.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type != "cpu")
    for layer in decoder_layers(scorer.lm):
        fully_shard(layer, reshard_after_forward=bool(plugin.reshard_after_forward), **options)
    fully_shard(scorer, **options)
    # A reference must round as the gathered weights do, or it would differ from the policy before any step.
    beside = (each for model in frozen for each in model.parameters() if each.device.type == device.type)
    cast((each for each in beside if not _is_quantized(each)), compute)


def save_shards(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    """Each rank writes its share of the trained weights and of the optimizer's state.

    The Trainer's own files would hold every frozen weight too, and do not load if a weight had no gradient.
    """
    saved = optimizer.state_dict()
    state = {number: _local(each) for number, each in saved["state"].items()}
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(_trained_shards(model), _own_file(folder, "weights"))
    torch.save(saved | {"state": state}, _own_file(folder, "optimizer"))


def has_shards(folder: Path) -> bool:
    """A checkpoint of format version 1 has the Trainer's files instead."""
    return _own_file(folder, "weights").is_file()


def load_weights(model: nn.Module, folder: Path) -> None:
    saved = _read(folder, "weights")
    for name, shard in _trained_shards(model).items():
        shard.copy_(saved[name])


def load_optimizer(optimizer: Optimizer, folder: Path) -> None:
    saved = _read(folder, "optimizer")
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number, state in saved["state"].items():
        # All but the count of steps is sharded like the weight.
        moments = {name: torch.empty_like(weights[number]) for name in state if name != "step"}
        for name, shard in _local(moments).items():
            shard.copy_(state[name])
        state |= moments
    optimizer.load_state_dict(saved)


def _is_quantized(weight: nn.Parameter) -> bool:
    """Sharding would strip such a weight of its scales."""
    return not weight.is_floating_point() or hasattr(weight, "quant_state")


def _trained_shards(model: nn.Module) -> dict[str, Tensor]:
    reshard(model)
    return _local({name: each.detach() for name, each in model.named_parameters() if each.requires_grad})


def _local(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each.to_local() if isinstance(each, DTensor) else each for name, each in tensors.items()}


def _own_file(folder: Path, part: str) -> Path:
    return folder / f"fsdp_{part}_rank{ranks.index()}.pt"


def _read(folder: Path, part: str) -> dict[str, Any]:
    return torch.load(_own_file(folder, part), map_location="cpu", weights_only=True)
