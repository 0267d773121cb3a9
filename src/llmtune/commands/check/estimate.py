"""Estimates a run's memory and work on given devices, from traces of its own micro-batches."""

import math
from dataclasses import dataclass

from llmtune.commands.check.micro_batches import MicroBatches, sample_micro_batches
from llmtune.core.config.options import Config
from llmtune.generation.generator import SHARE_FOR_CACHE, default_batch_size
from llmtune.generation.scheduler import capacity_for
from llmtune.models.kernels.paged_attention import FLASH_PAGE, PORTABLE_PAGE
from llmtune.training.memory.budget import Budget, BudgetSearch, allocator_slack, program_bytes
from llmtune.training.memory.deployment import GPUS_OF_A_NODE, Deployment
from llmtune.training.memory.state import VLLM_SPARE_SHARE, State, optimizer_bytes
from llmtune.training.memory.trace import Trace, Tracer
from llmtune.training.plan import Plan

_HOST_BYTES_OF_A_PROCESS = 3_000_000_000  # Python, torch and CUDA's libraries


@dataclass(frozen=True)
class Estimate:
    """Every size is in bytes, and for one device unless its name says otherwise."""

    plan: Plan
    deployment: Deployment
    state: State
    budget: Budget
    micro_batches: MicroBatches
    largest: Trace
    typical: Trace

    @classmethod
    def of(cls, tracer: Tracer, plan: Plan, deployment: Deployment, state: State) -> "Estimate":
        budget = BudgetSearch(tracer, plan, deployment, state).choose()
        batches = sample_micro_batches(plan, deployment, budget.tokens, tracer.packs)
        largest = typical = tracer.trace(batches.largest, deployment, budget.savings)
        if batches.typical_tokens != batches.largest_tokens and deployment.device.type == "cuda":
            typical = tracer.trace(batches.typical, deployment, budget.savings)
        return cls(plan, deployment, state, budget, batches, largest, typical)

    @property
    def parts(self) -> dict[str, int]:
        parts = {
            "weights": self.state.weights,
            "gradients and optimizer": self.state.optimizer,
            "activations": int(self.largest.total.peak * allocator_slack(self.deployment)),
            "auxiliary models": self.state.auxiliary_models,
            "KV cache": self._cache_bytes,
            "weights for generation": self._gathered_for_generation,
            "sleeping vLLM": self.state.sleeping_vllm,
            "vLLM awake, at least": self._awake_vllm,
            "program": program_bytes(self.deployment),
        }
        return {name: size for name, size in parts.items() if size}

    @property
    def peak(self) -> int:
        """A rollout and an update take turns, so only the larger of the two counts."""
        parts = self.parts
        generation = parts.get("KV cache", 0) + parts.get("weights for generation", 0) + self._awake_vllm
        return sum(parts.values()) - min(generation, parts.get("activations", 0))

    @property
    def fits(self) -> bool:
        return self.peak <= self.deployment.capacity

    @property
    def host_bytes(self) -> int:
        """Counts all the processes of one node."""
        processes = min(self.deployment.processes, GPUS_OF_A_NODE)
        if self.deployment.device.type != "cuda":
            return processes * self.peak
        return processes * (_HOST_BYTES_OF_A_PROCESS + self.state.on_host + self.largest.total.offloaded)

    @property
    def disk(self) -> dict[str, int]:
        plan, state = self.plan, self.state
        trained = state.trained * self.deployment.precision.master.itemsize
        saved = trained if plan.tuning.method.trains_adapter else state.model
        resumable = 0 if plan.args.save_only_model else state.trained * optimizer_bytes(plan, self.deployment)
        adapter_parameters = state.trained // plan.stage.trained_models * plan.tuning.method.trains_adapter
        stored_size = getattr(plan.source.config.dtype, "itemsize", 2)
        return {
            "model_bytes": saved,
            "checkpoint_bytes": 0 if plan.args.save_strategy == "no" else saved + resumable,
            "export_bytes": (state.parameters - adapter_parameters) * stored_size,
        }

    @property
    def completions(self) -> int:
        """Counts those that one process samples in a rollout."""
        schedule = self.plan.stage.schedule
        prompts = math.ceil(self.plan.steps.size * schedule.minibatches / self.deployment.processes)
        return prompts * schedule.completions if schedule.new_tokens else 0

    @property
    def completion_bytes(self) -> int:
        token_bytes = self.largest.forward.cached * self.deployment.sequence_size  # a rank has some heads
        page = FLASH_PAGE if self.deployment.device.type == "cuda" else PORTABLE_PAGE
        return token_bytes * page * math.ceil(self.plan.longest / page) // self.plan.stage.trained_models

    @property
    def completions_at_once(self) -> int:
        """Counts those that fit at their full length. Shorter ones leave their pages to others."""
        return min(self._cache_bytes // max(self.completion_bytes, 1), self._generation_batch_size)

    @property
    def _generation_batch_size(self) -> int:
        return self.plan.config.generation_batch_size or default_batch_size(self.deployment.device)

    @property
    def _cache_bytes(self) -> int:
        """The cache takes what its completions could fill, within the free memory. One always fits."""
        if not _samples_natively(self.plan.config, self.completions):
            return 0
        capacity = capacity_for(self._generation_batch_size, self.plan.stage.schedule.completions)
        taken = self.state.on_device + self._gathered_for_generation + program_bytes(self.deployment)
        room = max(int(SHARE_FOR_CACHE * (self.deployment.capacity - taken)), self.completion_bytes)
        return min(min(self.completions, capacity) * self.completion_bytes, room)

    @property
    def _awake_vllm(self) -> int:
        """A server on the same device needs its weights, and the cache of one completion."""
        if not self.state.vllm_weights:
            return 0
        cache = self.completion_bytes // self.plan.config.vllm_tensor_parallel_size
        return self.state.vllm_weights + cache + int(VLLM_SPARE_SHARE * self.deployment.capacity)

    @property
    def _gathered_for_generation(self) -> int:
        config = self.plan.config
        gathers = self.deployment.sharding.gathers and config.ds3_gather_for_generation
        return self.state.model if gathers and _samples_natively(config, self.completions) else 0


def _samples_natively(config: Config, completions: int) -> bool:
    return completions > 0 and config.rollout_engine != "vllm"
