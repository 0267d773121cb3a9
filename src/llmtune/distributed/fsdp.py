"""Trains under FSDP2."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llmtune.distributed.engine import Engine, Model, Workload
from llmtune.distributed.mesh import mesh
from llmtune.distributed.precision import cast


class FsdpEngine(Engine[Model]):
    is_sharded = True

    def clip(self) -> Tensor | float | None:
        norm = super().clip()
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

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


def _is_quantized(weight: nn.Parameter) -> bool:
    """Tells whether a weight is quantized, in which case sharding would strip it of its scales."""
    return not weight.is_floating_point() or hasattr(weight, "quant_state")
