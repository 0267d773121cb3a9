"""Chooses how many tokens go through the model at once, and what is done to make room for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmtune.data.examples import Example, TokenSequence
from llmtune.models.experts import experts_per_token
from llmtune.models.modules import count_parameters, decoder_layers
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.memory.deployment import Deployment
from llmtune.training.memory.meter import pinned_size
from llmtune.training.memory.savings import Savings
from llmtune.training.memory.state import State, state_of
from llmtune.training.memory.trace import Tracer
from llmtune.training.plan import Plan

# Beyond these, larger micro-batches only take more memory: matrix products already run at full speed.
_CPU_TOKENS, _GPU_TOKENS = 512, 16384
_GPU_NUMBERS = 2**24  # in a micro-batch's hidden states, so a wide model needs fewer tokens
_FEWEST_GPU_TOKENS = 4096
_QUANTIZED_TOKENS = 1024  # each micro-batch dequantizes all the weights twice, and more would cost memory
_SHORT = 4096
_MOST_TARGETS = 16384  # with more, lm_head is slow to trace, and the layers decide the peak
_TILES, _FEWEST_TILE_TOKENS = 16, 512

# A trace counts tensors. Beside them are the gaps in an allocator's blocks, and the program itself.
GPU_SLACK, _GLIBC_SLACK = 1.1, 1.4
_SAFETY = 1.1
_CUDA_BYTES, _NCCL_BYTES = 600_000_000, 800_000_000
_PYTHON_BYTES, _GLOO_BYTES = 900_000_000, 200_000_000


class Budget(NamedTuple):
    tokens: int  # of one process's micro-batch
    savings: Savings


def choose_budget(plan: Plan, deployment: Deployment, model: ModelWrapper) -> Budget:
    """Chooses for a model that is loaded."""
    preferred = preferred_budget(plan, deployment, len(decoder_layers(model.lm)))
    # No model keeps as many numbers of a short sequence's token as it has weights.
    tokens = max(preferred.tokens, plan.undivided_tokens)
    if tokens <= _SHORT and 8 * tokens * count_parameters(model)[1] < deployment.capacity:
        return preferred
    tracer = Tracer(plan, model.paths)
    return BudgetSearch(tracer, plan, deployment, state_of(plan, tracer.lm, deployment)).choose()


def allocator_slack(deployment: Deployment) -> float:
    return _GLIBC_SLACK if deployment.device.type == "cpu" else GPU_SLACK


def program_bytes(deployment: Deployment) -> int:
    alone, group = (
        (_CUDA_BYTES, _NCCL_BYTES) if deployment.device.type == "cuda" else (_PYTHON_BYTES, _GLOO_BYTES)
    )
    return alone + group * (deployment.processes > 1)


def preferred_budget(plan: Plan, deployment: Deployment, layers: int) -> Budget:
    """Returns what the flags ask for, and otherwise what is fastest when memory is ample."""
    # A prefix is shared only within a micro-batch, so a long one needs room for several sequences.
    with_sharing = deployment.per_process(plan.longest + 2 * plan.shared_tokens)
    tokens = plan.config.micro_batch_tokens or max(_enough_tokens(deployment), with_sharing)
    options = plan.launch.flags.get("activation_checkpointing_kwargs") or {}
    offloads = bool(plan.config.activation_offloading or options.get("offload"))
    tile_tokens = _tile_tokens(plan, deployment) if plan.config.tiled_mlp else 0
    return Budget(tokens, Savings(layers if plan.requested_checkpointing else 0, offloads, tile_tokens))


def stronger_savings(plan: Plan, deployment: Deployment, savings: Savings, layers: int) -> Iterator[Savings]:
    """Yields the steps beyond `savings` that the flags and the model allow, the cheapest first."""
    config = plan.config
    if plan.requested_checkpointing is None and savings.checkpointed_layers < layers:
        yield (savings := savings._replace(checkpointed_layers=layers))
    may_offload = (
        config.activation_offloading is None and savings.checkpointed_layers and not savings.offloads
    )
    if may_offload and _host_has_room(plan, deployment, layers):
        yield (savings := savings._replace(offloads=True))
    # ZeRO-3 needs the same calls on every rank, and a hypernetwork gives each token its own weights.
    is_tileable = (deployment.sharding.engine, deployment.sharding.stage) != ("ZeRO", 3)
    if config.tiled_mlp is None and is_tileable and not (savings.tile_tokens or plan.tuning.method.contexts):
        yield savings._replace(tile_tokens=_tile_tokens(plan, deployment))


@dataclass(frozen=True)
class BudgetSearch:
    """A peak is convex in the tokens and in the checkpointed layers, so interpolating never falls short."""

    tracer: Tracer
    plan: Plan
    deployment: Deployment
    state: State

    def choose(self) -> Budget:
        """Returns the fastest budget that fits, or else the one that comes nearest."""
        plan, deployment, layers, room = self.plan, self.deployment, self.tracer.layers, self._room
        tokens, savings = preferred = preferred_budget(plan, deployment, layers)
        least = self._least_tokens
        step = math.ceil(plan.steps.size / deployment.processes) * plan.most_example_tokens
        most = max(min(tokens, step), least)
        peak = self._peak(most, savings)
        if self.tracer.has_failed:  # so be safe rather than fast
            safer = next(stronger_savings(plan, deployment, savings, layers), savings)
            return Budget(plan.config.micro_batch_tokens or deployment.per_process(plan.longest), safer)
        if peak <= room:
            return preferred

        if not plan.config.micro_batch_tokens:
            tokens = deployment.per_process(plan.longest)
            if least < most:
                highest, peak = peak, self._peak(least, savings)
                if peak <= room:
                    return Budget(least + int((most - least) * (room - peak) / (highest - peak)), savings)
            most = least

        for stronger in stronger_savings(plan, deployment, savings, layers):
            lower = self._peak(most, stronger)
            if lower <= room and not savings.checkpointed_layers and stronger.checkpointed_layers:
                count = math.ceil(layers * (peak - room) / (peak - lower))
                return Budget(tokens, stronger._replace(checkpointed_layers=count))
            savings, peak = stronger, lower
            if peak <= room:
                break
        return Budget(tokens, savings)

    def may_fit(self) -> bool:
        """Tells whether the longest example has room with all savings, which takes at most one trace."""
        plan, deployment, layers = self.plan, self.deployment, self.tracer.layers
        savings = preferred_budget(plan, deployment, layers).savings
        *_, strongest = savings, *stronger_savings(plan, deployment, savings, layers)
        return self._room > 0 and self._peak(self._least_tokens, strongest) <= self._room * _SAFETY

    @property
    def _least_tokens(self) -> int:
        """Padding repeats a pair's prompt, and makes both sequences as long as the longer."""
        plan = self.plan
        if self.tracer.packs or plan.stage.schedule.new_tokens:
            return self.deployment.per_process(plan.undivided_tokens)
        return plan.longest * max(len(part.sequences) for part in plan.largest_example.parts())

    @property
    def _room(self) -> float:
        free = self.deployment.capacity - self.state.on_device - program_bytes(self.deployment)
        return free / (allocator_slack(self.deployment) * _SAFETY)

    def _peak(self, tokens: int, savings: Savings) -> int:
        """Traces a micro-batch of the longest sequences, in which nearly every token is a target."""
        plan, ranks = self.plan, self.deployment.sequence_size
        count, context = math.ceil(tokens * ranks / plan.longest), plan.largest_example.sequences[0].context
        length = max(math.ceil(tokens * ranks / count), 2)
        start = max(length - _MOST_TARGETS * ranks // count, 1)
        sequences = [
            replace(TokenSequence.labelled([token] * length, start), context=context)
            for token in range(count)
        ]
        return self.tracer.trace([Example(0, sequences)], self.deployment, savings).total.peak


def _host_has_room(plan: Plan, deployment: Deployment, layers: int) -> bool:
    """Pinned memory cannot be swapped. Devices other than CUDA's share the host's memory anyway."""
    width = getattr(deployment.source.config.get_text_config(), "hidden_size", 0)
    states = deployment.per_process(plan.undivided_tokens) * width * deployment.precision.compute.itemsize
    return deployment.device.type == "cuda" and layers * pinned_size(states) <= deployment.host_capacity


def _enough_tokens(deployment: Deployment) -> int:
    config = deployment.source.config.get_text_config()
    if deployment.device.type == "cpu":
        return _QUANTIZED_TOKENS if deployment.source.is_quantized else _CPU_TOKENS
    if experts_per_token(config):  # each expert sees only a few of a micro-batch's tokens
        return _GPU_TOKENS
    return min(max(_GPU_NUMBERS // getattr(config, "hidden_size", 1024), _FEWEST_GPU_TOKENS), _GPU_TOKENS)


def _tile_tokens(plan: Plan, deployment: Deployment) -> int:
    return max(math.ceil(deployment.per_process(plan.undivided_tokens) / _TILES), _FEWEST_TILE_TOKENS)
