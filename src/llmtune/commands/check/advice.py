"""Searches for the fastest set-up in which a run fits, on the same GPUs or else on more."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from llmtune.commands.check.estimate import Estimate
from llmtune.commands.check.timing import run_seconds
from llmtune.core import console
from llmtune.core.gpus import MOST_GPUS, Gpu
from llmtune.distributed.fsdp_config import with_fsdp
from llmtune.errors import UsageError
from llmtune.models.loading.quantization import Quantization
from llmtune.models.loading.source import ModelSource
from llmtune.training.memory.budget import BudgetSearch
from llmtune.training.memory.deployment import GPUS_OF_A_NODE, Deployment, Sharding
from llmtune.training.memory.state import state_of
from llmtune.training.memory.trace import Tracer
from llmtune.training.plan import Plan

CHANGES_RESULT = ("quantization_bit",)
_HOST_TO_GPUS, _SMALLEST_HOST = 3, 32e9  # a host seldom has more than this multiple of its GPUs' memory


class Advice(NamedTuple):
    estimate: Estimate
    flags: dict[str, Any]  # to set in the command. None removes one.


def advise(tracer: Tracer, failed: Estimate, gpu: Gpu) -> Advice | None:
    """Doubles the GPUs until some set-up fits. Each GPU keeps its examples, so a step grows with them."""
    plan, deployment = _with_free_budget(failed.plan), failed.deployment
    # No candidate has DeepSpeed or --device_map, so each trains fp32 weights, with a process for each GPU.
    precision = (
        replace(deployment.precision, master=torch.float32) if plan.launch.zero else deployment.precision
    )
    deployment = replace(
        deployment, precision=precision, processes=max(deployment.processes, deployment.sharding.shards)
    )
    sources = [deployment.source, *_in_4_bits(plan)]
    while deployment.processes <= MOST_GPUS:
        plan = plan.on_processes(deployment.processes)
        found = (_first_that_fits(tracer, plan, replace(deployment, source=source)) for source in sources)
        if estimates := [estimate for estimates in found for estimate in estimates]:
            fastest = min(estimates, key=lambda estimate: sum(run_seconds(estimate, gpu)))
            return Advice(fastest, _flags(failed, fastest))
        deployment = replace(deployment, processes=2 * deployment.processes)
    return None


def _first_that_fits(tracer: Tracer, plan: Plan, deployment: Deployment) -> Iterator[Estimate]:
    """Yields an estimate for each engine that can fit. Splitting sequences further would only cost time."""
    count, has_found = deployment.processes, False
    sizes = [size for size in range(1, count + 1) if count % size == 0 and size <= tracer.most_sequence_ranks]
    sharded = [Sharding("FSDP", 3, count)] if count > 1 else []
    for sharding in (Sharding(), *sharded, Sharding("FSDP", 3, count, True, True)):
        if (sharding.offloads_weights and has_found) or (
            sharding.gathers and not _can_shard(plan, deployment)
        ):
            return
        state = state_of(plan, tracer.lm, replace(deployment, sharding=sharding))
        for size in sizes:
            candidate = replace(deployment, sharding=sharding, sequence_size=size)
            may_fit = BudgetSearch(tracer, plan, candidate, state).may_fit()
            if may_fit and _is_practical(estimate := Estimate.of(tracer, plan, candidate, state)):
                has_found = True
                yield estimate
                break


def _is_practical(estimate: Estimate) -> bool:
    deployment = estimate.deployment
    node_capacity = deployment.capacity * min(deployment.processes, GPUS_OF_A_NODE)
    return estimate.fits and estimate.host_bytes <= max(_HOST_TO_GPUS * node_capacity, _SMALLEST_HOST)


def _can_shard(plan: Plan, deployment: Deployment) -> bool:
    try:
        with_fsdp(plan.config.trainer | {"fsdp": True})
    except UsageError:  # for its optimizer
        return False
    source = deployment.source
    return not (source.stays_as_stored or source.bits == 8 or plan.tuning.method.prefix_length)


def _with_free_budget(plan: Plan) -> Plan:
    """Leaves to llmtune the size of a micro-batch, and each saving that the flags have turned off."""
    config, flags = plan.config, dict(plan.launch.flags)
    if not flags.get("activation_checkpointing"):
        flags.pop("activation_checkpointing", None)
    savings = {name: getattr(config, name) or None for name in ("activation_offloading", "tiled_mlp")}
    config = config.replace(micro_batch_tokens=None, **savings)
    return replace(plan, config=config, launch=replace(plan.launch, flags=flags))


def _in_4_bits(plan: Plan) -> list[ModelSource]:
    source, method = plan.source, plan.tuning.method
    if source.stays_as_stored or source.bits == 4 or plan.tuning.changes_base or not method.trains_adapter:
        return []
    try:
        with console.quiet():
            return [source.quantized(Quantization(4))]
    except UsageError:
        return []


def _flags(failed: Estimate, fitting: Estimate) -> dict[str, Any]:
    before, deployment, config = failed.deployment, fitting.deployment, failed.plan.config
    tokens, savings = fitting.budget
    is_in_the_way = {
        "micro_batch_tokens": config.micro_batch_tokens not in (None, tokens),
        "activation_checkpointing": failed.plan.requested_checkpointing is False
        and savings.checkpointed_layers,
        "activation_offloading": config.activation_offloading is False and savings.offloads,
        "tiled_mlp": config.tiled_mlp is False and savings.tile_tokens,
    }
    flags: dict[str, Any] = dict.fromkeys(filter(is_in_the_way.get, is_in_the_way))
    if (sharding := deployment.sharding) != before.sharding:
        flags |= {name: None for name in ("deepspeed", "fsdp", "fsdp_config") if config.trainer.get(name)}
        flags |= {"device_map": None} if config.device_map else {}
        flags |= {"fsdp": True} if sharding.gathers else {}
        flags |= {"fsdp_config": {"cpu_offload": True}} if sharding.offloads_weights else {}
    if deployment.processes != before.processes or flags.get("fsdp"):
        flags["num_processes"] = deployment.processes
    if deployment.sequence_size != before.sequence_size:
        flags["sequence_parallel_size"] = deployment.sequence_size
    if deployment.source is not before.source:
        flags["quantization_bit"] = 4
    return flags
