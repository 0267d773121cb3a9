"""Trains under FSDP2."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llmtune.core.upgrade.checkpoints import load_fsdp_optimizer_state, load_fsdp_weights
from llmtune.distributed.engine import Engine, Model, SaveFile, Workload, read
from llmtune.distributed.mesh import mesh
from llmtune.distributed.precision import cast
from llmtune.distributed.sharding import reshard


class FsdpEngine(Engine[Model]):
    """Each rank saves its share of the trained weights and of the optimizer's state.

    accelerate's files would hold every frozen weight too, and would not load if a weight had no gradient.
    """

    is_sharded = True

    def clip(self) -> Tensor | float | None:
        norm = super().clip()
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def load_shards(self, folder: Path) -> None:
        if not (file := _rank_file(folder, "weights")).is_file():
            load_fsdp_weights(folder, self.accelerator, self.model)
            return
        saved = read(file)
        for name, shard in self._trained_shards().items():
            shard.copy_(saved[name])

    @property
    def _plugin(self) -> Any:
        return self.accelerator.state.fsdp_plugin

    def _prepare(self, workload: Workload[Model]) -> tuple[Any, Any, Any]:
        """Makes a unit of each decoder layer, and one of the rest. accelerate then leaves the model alone.

        Its own division would part the embeddings from a tied lm_head once peft has wrapped them.
        """
        device = self.args.device
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (mesh.data.size,)),
            # Gradients are summed over ranks in fp32. Inputs are left to autocast, as they are without FSDP.
            "mp_policy": MixedPrecisionPolicy(workload.dtype, torch.float32, cast_forward_inputs=False),
            "ignored_params": set(filter(_is_quantized, self.model.parameters())),
        }
        if self._plugin.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type != "cpu")
        for layer in workload.layers:
            fully_shard(layer, reshard_after_forward=bool(self._plugin.reshard_after_forward), **options)
        fully_shard(self.model, **options)
        self._plugin.auto_wrap_policy = None
        # A reference must round as the gathered weights do, or it would differ from the policy at step 0.
        frozen = (weight for model in workload.frozen for weight in model.parameters())
        cast(
            (weight for weight in frozen if weight.device.type == device.type and not _is_quantized(weight)),
            workload.dtype,
        )
        return super()._prepare(workload)

    def _save_optimizer(self, folder: Path, save_file: SaveFile) -> None:
        saved = self.optimizer.state_dict()
        state = {number: _local(moments) for number, moments in saved["state"].items()}
        save_file(self._trained_shards(), _rank_file(folder, "weights"))
        save_file(saved | {"state": state}, _rank_file(folder, "optimizer"))

    def _load_optimizer(self, folder: Path) -> None:
        if not (file := _rank_file(folder, "optimizer")).is_file():
            load_fsdp_optimizer_state(folder, self.accelerator, self.optimizer, self.model)
            return
        saved = read(file)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for number, state in saved["state"].items():
            # All but the count of steps is sharded like the weight.
            moments = {name: torch.empty_like(weights[number]) for name in state if name != "step"}
            for name, shard in _local(moments).items():
                shard.copy_(state[name])
            state |= moments
        self.optimizer.load_state_dict(saved)

    def _trained_shards(self) -> dict[str, Tensor]:
        reshard(self.model)
        named = self.model.named_parameters()
        return _local({name: weight.detach() for name, weight in named if weight.requires_grad})


def _is_quantized(weight: nn.Parameter) -> bool:
    """Tells whether a weight is quantized, in which case sharding would strip it of its scales."""
    return not weight.is_floating_point() or hasattr(weight, "quant_state")


def _local(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to_local() if isinstance(tensor, DTensor) else tensor for name, tensor in tensors.items()
    }


def _rank_file(folder: Path, part: str) -> Path:
    return folder / f"fsdp_{part}_rank{mesh.rank}.pt"
