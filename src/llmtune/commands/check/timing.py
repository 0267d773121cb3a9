"""Calculates a step's work from a trace, and from that a range for the time of the whole run."""

import math
from typing import NamedTuple

from llmtune.commands.check.estimate import Estimate
from llmtune.core.gpus import Gpu
from llmtune.training.memory.deployment import GPUS_OF_A_NODE

_NETWORK_RATE, _HOST_LINK_RATE = 50e9, 20e9  # bytes a second, for each GPU
_HOST_OPTIMIZER_RATE = 5e8  # numbers a second


class Efficiency(NamedTuple):
    """Gives the shares of a GPU's peak rates that a run reaches."""

    arithmetic: float
    bandwidth: float
    launch_seconds: float  # that the host needs for each kernel
    overlaps: bool  # the exchanges hide behind the arithmetic
    completion_length: float  # as a share of --max_new_tokens


_BEST, _WORST = Efficiency(0.7, 0.8, 8e-6, True, 0.25), Efficiency(0.4, 0.5, 25e-6, False, 1.0)


class StepWork(NamedTuple):
    """Describes what one device does in a step, with its share of the reference's and rewards' passes."""

    flops: int
    moved_bytes: int  # by the operators other than products
    traffic_bytes: int  # sent to other devices
    launches: int
    host_waits: int


def step_work(estimate: Estimate) -> StepWork:
    plan, batches, state, trace = estimate.plan, estimate.micro_batches, estimate.state, estimate.typical
    # A frozen model's pass is counted as the policy's forward pass, in proportion to its parameters.
    passes = state.auxiliary_parameters / state.parameters / plan.stage.schedule.epochs

    def in_step(name: str, micro_batches: float) -> int:
        return int(micro_batches * (getattr(trace.total, name) + passes * getattr(trace.forward, name)))

    return StepWork(
        in_step("flops", batches.typical_per_step),
        in_step("moved", batches.typical_per_step),
        in_step("traffic", batches.typical_per_step) + int(_engine_traffic(estimate, passes)),
        in_step("launches", batches.per_step),
        int(batches.per_step * trace.total.waits),
    )


def run_seconds(estimate: Estimate, gpu: Gpu) -> tuple[float, float]:
    """Leaves out loading, evaluating and saving, and the time of reward functions and tools."""
    plan, work = estimate.plan, step_work(estimate)
    link_rate = gpu.link_rate * 1e9
    if estimate.deployment.processes > GPUS_OF_A_NODE:
        link_rate = min(link_rate, _NETWORK_RATE)

    def seconds(efficiency: Efficiency) -> float:
        memory_rate = gpu.memory_rate * 1e9 * efficiency.bandwidth
        device = work.flops / (gpu.teraflops * 1e12 * efficiency.arithmetic) + work.moved_bytes / memory_rate
        compute = max(device, work.launches * efficiency.launch_seconds)
        exchange = work.traffic_bytes / (link_rate * efficiency.bandwidth)
        step = (max if efficiency.overlaps else math.fsum)([compute, exchange]) + _offload_seconds(estimate)
        rollout = efficiency.completion_length * _decoded_bytes(estimate) / memory_rate
        return plan.max_steps * (step + rollout / plan.stage.schedule.updates_per_rollout)

    return seconds(_BEST), seconds(_WORST)


def _engine_traffic(estimate: Estimate, frozen_passes: float) -> float:
    """A ring sends (N - 1) / N of a tensor to gather or to scatter it, and twice that to all-reduce it."""
    deployment, state, micro_batches = estimate.deployment, estimate.state, estimate.micro_batches.per_step
    sharding, gradients = deployment.sharding, state.trained * deployment.precision.master.itemsize
    scattered = gradients * (micro_batches if sharding.stage >= 2 else 1)
    gathered = state.gathered_model * micro_batches * (2 + frozen_passes) if sharding.gathers else gradients
    return (scattered + gathered) * (1 - 1 / deployment.processes)


def _offload_seconds(estimate: Estimate) -> float:
    state, sharding = estimate.state, estimate.deployment.sharding
    fetched = 2 * estimate.micro_batches.per_step * state.model * sharding.offloads_weights
    updated = state.trained * sharding.offloads_optimizer
    return (fetched / _HOST_LINK_RATE + updated / _HOST_OPTIMIZER_RATE) / sharding.shards


def _decoded_bytes(estimate: Estimate) -> float:
    """Each new token reads the weights once for its batch, and half of a full cache on average."""
    batches = math.ceil(estimate.completions / (estimate.completions_at_once or estimate.completions or 1))
    read = batches * estimate.state.gathered_model + estimate.completions * estimate.completion_bytes / 2
    return estimate.plan.stage.schedule.new_tokens * read
