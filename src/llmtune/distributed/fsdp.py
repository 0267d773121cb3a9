"""Trains under FSDP2."""

import re
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llmtune.distributed import fsdp_weights, sharding
from llmtune.distributed.engine import Engine, Model, Workload
from llmtune.distributed.fsdp_weights import FsdpLayout, shard_of
from llmtune.distributed.precision import cast
from llmtune.errors import UsageError

# The output has views of lm_head's weights, and its `anchor` starts FSDP's backward pass in any case.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPModelWrapper\) returned a view")


class FsdpEngine(Engine[Model]):
    is_sharded = True

    def clip(self) -> Tensor | float | None:
        norm = super().clip()
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def _adopt(self, workload: Workload[Model]) -> Model:
        layout, policy_weights = workload.fsdp, set(workload.model.parameters())
        assert layout is not None
        for frozen in workload.frozen:
            if any(map(shard_of, frozen.parameters())):  # or it has a device of its own
                for weight in frozen.parameters():
                    fsdp_weights.shard(weight, layout)
                # The reference of a fully tuned model was copied from its fp32 weights.
                cast(filter(shard_of, set(frozen.parameters()) - policy_weights), layout.dtype)
        return shard_model(workload.model, workload.layers, layout)

    def _prepare(self, workload: Workload[Model]) -> tuple[Any, Any, Any]:
        optimizer = self.accelerator.prepare_optimizer(workload.make_optimizer(self.model))
        return self.model, optimizer, workload.make_scheduler(optimizer)


def shard_model(model: Model, layers: Sequence[nn.Module], layout: FsdpLayout) -> Model:
    """Shards the weights that are still whole, and returns a second module tree that trains the shards.

    FSDP's hooks need every rank to make the same calls. Evaluation and rollouts do not, and so they run on
    the first tree. Each of the `layers` is a unit, and the rest is one, which keeps a tied lm_head tied.
    """
    for name, weight in model.named_parameters():
        if weight.requires_grad and re.search(r"experts\.\d", name):
            raise UsageError(
                f"--fsdp cannot train {name}: the ranks would each have the gradients of other experts. "
                "Use --deepspeed zero2."
            )
        fsdp_weights.shard(weight, layout)
    twin = sharding.copy_tree(model, keep=[*model.parameters(), *model.buffers()])
    paths = {module: path for path, module in model.named_modules()}
    options: dict[str, Any] = {
        "mesh": layout.device_mesh,
        # Gradients are summed over ranks in fp32. Inputs are left to autocast, as they are without FSDP.
        "mp_policy": MixedPrecisionPolicy(layout.dtype, torch.float32, cast_forward_inputs=False),
        "ignored_params": {
            weight for weight in model.parameters() if not (shard_of(weight) or weight.requires_grad)
        },
    }
    if layout.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=layout.device.type != "cpu")
    for layer in layers:
        unit = twin.get_submodule(paths[layer])
        _make_unit(unit, reshard_after_forward=layout.reshard_after_forward, **options)
    _make_unit(twin, **options)
    return twin


def _make_unit(unit: nn.Module, **options: Any) -> None:
    """FSDP plans on empty weights, and then gets the shards that exist already."""
    weights = {name: weight for name, weight in unit.named_parameters() if shard_of(weight)}
    empty = {
        weight: nn.Parameter(
            torch.empty(shard.tensor.shape, dtype=shard.tensor.dtype, device="meta"), weight.requires_grad
        )
        for weight in weights.values()
        if (shard := shard_of(weight))
    }
    sharding.substitute(unit, empty)
    fully_shard(unit, **options)
    shards: dict[nn.Parameter, Any] = {
        unit.get_parameter(name): sharding.as_trained(weight).requires_grad_(weight.requires_grad)
        for name, weight in weights.items()
    }
    sharding.substitute(unit, shards)
    if packed := {name: weight for name, weight in weights.items() if fsdp_weights.is_4_bit(weight)}:
        unit.register_forward_pre_hook(partial(_restore_4_bit, packed))


def _restore_4_bit(weights: dict[str, nn.Parameter], unit: nn.Module, _: object) -> None:
    """Gives gathered weights their class and scales. FSDP refills these same objects from then on."""
    for name, weight in weights.items():
        if not fsdp_weights.is_4_bit(gathered := unit.get_parameter(name)):
            gathered.data = fsdp_weights.as_packed(gathered.data, weight)
            gathered.__class__ = type(weight)
            vars(gathered).update(vars(weight), fsdp_shard=None)
