"""Estimates the memory that a run will need, from a model with no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
from torch import nn
from transformers import AutoModel, PreTrainedModel

from llmtune.commands.check.dataset_stats import sample_steps
from llmtune.data.batches import group_for_packing, group_for_padding, pack, share_of_rank
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.memory import device_memory
from llmtune.distributed.mesh import mesh
from llmtune.models.experts import fused_experts
from llmtune.models.families import quirks_of
from llmtune.models.kernels import liger
from llmtune.models.kernels.attention import kernel_choices
from llmtune.models.kernels.fusing import liger_operators
from llmtune.models.loading.layered import skeleton
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods import lora
from llmtune.models.modules import decoder_layers
from llmtune.training.memory import budget
from llmtune.training.memory.activations import Footprint, footprint_of
from llmtune.training.plan import Plan
from llmtune.training.schedule import RolloutSchedule

_STEPS_SAMPLED = 500


def _micro_batches(plan: Plan, tokens: int) -> tuple[float, list[Example], int]:
    """Returns the share of tokens that sharing saves, the largest micro-batch, and its size."""
    method, schedule = plan.tuning.method, plan.stage.schedule
    packs = plan.launch.placement.packing and not method.prefix_length
    shares = packs and not method.config.shift_attn

    def batches_of(step: Sequence[Example]) -> Iterator[tuple[int, list[Example]]]:
        shard = share_of_rank(step, 0, mesh.data.size)
        parts = [
            part
            for example in shard
            for part in (_completed(example, schedule) if schedule.new_tokens else example.parts())
        ]
        for group in group_for_packing(parts, tokens, shares) if packs else group_for_padding(parts, tokens):
            sequences = [sequence for example in group for sequence in example.sequences]
            yield pack(sequences).input_ids.numel() if shares else _length(sequences, packs), group

    batches = [batch for step in sample_steps(plan, _STEPS_SAMPLED) for batch in batches_of(step)]
    unshared = sum(example.tokens for _, group in batches for example in group)
    saved = 1 - sum(size for size, _ in batches) / unshared
    size, largest = max([*batches, *batches_of([plan.largest_example()])], key=lambda batch: batch[0])
    return max(saved, 0), largest, size


def _length(sequences: Sequence[TokenSequence], packed: bool) -> int:
    lengths = [len(sequence.ids) for sequence in sequences]
    return sum(lengths) if packed else max(lengths) * len(lengths)


def _completed(example: Example, schedule: RolloutSchedule) -> list[Example]:
    """Returns a prompt with each of the longest completions that it could get."""
    prompt = example.sequences[0].ids
    completions = ([token] * schedule.new_tokens for token in range(schedule.completions))
    return [
        Example(example.index, [TokenSequence.labelled(prompt + ids, len(prompt))]) for ids in completions
    ]


# An allocator holds a multiple of the activations, and some more. These are fitted to runs on a CPU.
_PER_ACTIVATION, _FURTHER_BYTES = 1.05, 350_000_000


@dataclass(frozen=True)
class MemoryEstimate:
    micro_batch_tokens: int
    checkpointing: bool
    share_saved: float  # of the tokens, by computing shared prefixes once
    largest_batch: list[Example]
    largest_batch_tokens: int
    memory: dict[str, int]  # bytes on each device, by what takes them
    available: int
    checkpointed_layers: int = 0


def estimate_memory(plan: Plan) -> MemoryEstimate:
    placement, shares, models = plan.launch.placement, plan.launch.shares, plan.stage.trained_models
    model = _skeleton(plan.source.kind, plan.source)
    trained = plan.tuning.method.count_added(model)  # this also refuses a misspelt module
    trained += sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = _frozen_bytes(model, plan.source, plan)
    weights = models * trained * placement.precision.master.itemsize
    memory = {
        "weights": int(shares.weights * (weights + frozen + _companions(plan, trained))),
        "gradients and optimizer": int(weights * (shares.gradients + 2 * shares.optimizer)),
    }
    room = budget.Memory(
        model, placement, sum(memory.values()), models, plan.longest, _footprint(model, plan)
    )
    tokens, checkpointed = plan.fit(room)
    saved, largest, size = _micro_batches(plan, tokens)
    bytes_per_token = room.per_token(checkpointed, is_cautious=False)
    memory["activations"] = int(models * size * bytes_per_token * _PER_ACTIVATION)
    if plan.source.quantization and plan.source.quantization.experts:
        memory["one layer's dequantized experts"] = (
            _layer_of_experts(model) * placement.precision.compute.itemsize
        )
    resident = psutil.Process().memory_info().rss if placement.device.type == "cpu" else 0
    memory["program"] = _FURTHER_BYTES + resident
    available = device_memory(placement.device)
    return MemoryEstimate(tokens, checkpointed > 0, saved, largest, size, memory, available, checkpointed)


def _footprint(model: PreTrainedModel, plan: Plan) -> Footprint:
    """Predicts the fast paths that the run will take if they pass their start-up comparison."""
    method, placement = plan.tuning.method, plan.launch.placement
    packs = placement.packing and not method.prefix_length and not quirks_of(model.config).other_layer_types
    kernels = kernel_choices(placement.attention, placement.device, placement.precision.compute)[0]
    has_liger = placement.liger and liger.runs_on(placement.device) and liger.NORM in liger_operators(model)
    is_whole = plan.launch.shares.weights == 1 and not placement.over_devices
    return footprint_of(model, method, kernels if packs else (), has_liger, is_whole, plan.args.device)


def _skeleton(kind: Any, source: ModelSource) -> PreTrainedModel:
    model = skeleton(kind, source.config, source.options.trust_remote_code)
    model.is_quantized = source.is_quantized
    return model.requires_grad_(False)


def _frozen_bytes(model: PreTrainedModel, source: ModelSource, plan: Plan) -> float:
    quantization = source.quantization
    packed = {layer.weight for layer in _linear(model)} if source.bits else set()
    if quantization and quantization.experts:
        packed.update(fused_experts(model).values())
    packed_size = quantization.bytes_per_weight if quantization else source.bits / 8
    size = plan.launch.placement.precision.compute.itemsize
    return sum(
        weight.numel() * (packed_size if weight in packed else size)
        for weight in model.parameters()
        if not weight.requires_grad
    )


def _layer_of_experts(model: PreTrainedModel) -> int:
    return max(
        sum(weight.numel() for weight in fused_experts(layer).values()) for layer in decoder_layers(model)
    )


def _companions(plan: Plan, trained: int) -> float:
    """Counts the bytes of the frozen models. An adapter on the trained model's base takes almost none."""
    total: float = (
        trained * plan.launch.placement.precision.master.itemsize if plan.stage.copies_policy else 0
    )
    for flag, source in plan.stage.auxiliary_sources:
        is_alike = source.adapters and source.config.model_type == plan.source.config.model_type
        if not (plan.tuning.method.trains_adapter and is_alike) and not getattr(
            plan.config, f"{flag}_device"
        ):
            total += _frozen_bytes(_skeleton(AutoModel, source), source, plan)
    return total


def _linear(model: PreTrainedModel) -> list[nn.Module]:
    head = model.get_output_embeddings()
    return [module for module in model.modules() if lora.is_linear(module) and module is not head]
