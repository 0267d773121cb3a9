"""Describes the devices that a run trains on, and how it divides its state among them."""

from dataclasses import dataclass
from typing import Literal

import torch

from llmtune.distributed.fsdp_config import asks_for_offload
from llmtune.distributed.memory import device_memory
from llmtune.distributed.mesh import mesh
from llmtune.distributed.precision import Precision
from llmtune.models.loading.source import ModelSource
from llmtune.training.plan import Plan

GPUS_OF_A_NODE = 8  # where the machine is not this one


@dataclass(frozen=True)
class Sharding:
    """`stage` is ZeRO's: 1 divides the optimizer's state, 2 the gradients too, and 3 the weights too."""

    engine: Literal["DDP", "ZeRO", "FSDP", "device_map"] = "DDP"
    stage: int = 0
    shards: int = 1
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    reshards: bool = True  # or a layer stays gathered from its forward pass to its backward pass

    def share(self, from_stage: int) -> float:
        return 1 / self.shards if self.stage >= from_stage else 1

    @property
    def gathers(self) -> bool:
        """Tells whether each layer's weights are gathered when it runs."""
        return self.stage == 3 and self.engine != "device_map"


@dataclass(frozen=True)
class Deployment:
    """This is the run's own machine, or one that `llmtune check --gpus` is asked about."""

    device: torch.device
    capacity: int  # bytes of one device
    host_capacity: float  # bytes for one process
    processes: int
    precision: Precision
    sharding: Sharding
    sequence_size: int
    source: ModelSource  # which says how the weights are quantized

    @classmethod
    def of(cls, plan: Plan) -> "Deployment":
        placement = plan.launch.placement
        spread = torch.accelerator.device_count() if placement.over_devices else 1
        # A dry run is one process, which stands for all of those that will share the host's memory.
        sharers = plan.launch.processes // mesh.size if placement.device.type == "cpu" else 1
        return cls(
            placement.device,
            device_memory(placement.device) // sharers,
            device_memory(torch.device("cpu")) * mesh.size // plan.launch.processes,
            plan.launch.processes,
            placement.precision,
            sharding_of(plan, max(plan.launch.processes, spread)),
            plan.config.sequence_parallel_size,
            plan.source,
        )

    def per_process(self, tokens: int) -> int:
        return -(-tokens // self.sequence_size)


def sharding_of(plan: Plan, devices: int) -> Sharding:
    launch = plan.launch
    if launch.zero:
        return Sharding(
            "ZeRO", launch.zero["stage"], devices, launch.offloads("optimizer"), launch.offloads("param")
        )
    if launch.config.trainer.get("fsdp"):
        settings = launch.config.trainer.get("fsdp_config", {})
        node = mesh.local_size if mesh.size > 1 else min(devices, GPUS_OF_A_NODE)
        shards, offloads = (
            node if settings.get("hybrid_shard") else devices,
            asks_for_offload(launch.config.trainer),
        )
        return Sharding("FSDP", 3, shards, offloads, offloads, settings.get("reshard_after_forward", True))
    return Sharding("device_map", 3, devices) if launch.placement.over_devices else Sharding()
