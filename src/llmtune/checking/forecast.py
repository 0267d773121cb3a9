"""The memory that a run will have, worked out on a model with no weights."""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel

from llmtune.checking.survey import sample_steps
from llmtune.config.options import Config
from llmtune.data.batches import group_for_packing, group_for_padding, pack, share_of_rank
from llmtune.data.examples import Example, TokenSequence
from llmtune.kernels import liger
from llmtune.kernels.attention import kernel_choices
from llmtune.kernels.fusing import liger_operators
from llmtune.models.experts import fused_experts
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods import lora
from llmtune.models.methods.freeze import freeze
from llmtune.models.modules import decoder_layers, other_layer_types, text_modules
from llmtune.training import budget
from llmtune.training.activations import Paths, paths_of
from llmtune.training.plan import Plan
from llmtune.training.stage import Stage

_STEPS_SAMPLED = 500


def foresee_rows(plan: Plan, tokens: int) -> tuple[float, list[Example], int]:
    """The share of tokens that sharing saves, and the largest row with its size."""
    config, stage = plan.config, plan.stage
    packs = config.packing and config.finetuning_type != "prefix"
    shares = packs and not config.shift_attn

    def rows_of(step: Sequence[Example]) -> Iterator[tuple[int, list[Example]]]:
        divide = functools.partial(_answered, stage) if stage.generated_tokens else stage.divide
        parts = [part for example in share_of_rank(step, 0, plan.args.world_size) for part in divide(example)]
        for group in group_for_packing(parts, tokens, shares) if packs else group_for_padding(parts, tokens):
            sequences = [sequence for example in group for sequence in example.sequences]
            yield pack(sequences).input_ids.numel() if shares else _length(sequences, packs), group

    rows = [row for step in sample_steps(plan, _STEPS_SAMPLED) for row in rows_of(step)]
    saved = 1 - sum(size for size, _ in rows) / sum(example.tokens for _, group in rows for example in group)
    size, largest = max([*rows, *rows_of([plan.largest_example()])], key=lambda row: row[0])
    return max(saved, 0), largest, size


def _length(sequences: Sequence[TokenSequence], packed: bool) -> int:
    lengths = [len(sequence.ids) for sequence in sequences]
    return sum(lengths) if packed else max(lengths) * len(lengths)


def _answered(stage: Stage, example: Example) -> list[Example]:
    """A prompt with each of the longest answers that it could get."""
    prompt = example.sequences[0].ids
    answers = ([token] * stage.generated_tokens for token in range(stage.completions_per_prompt))
    return [Example(example.row, [TokenSequence.labelled(prompt + ids, len(prompt))]) for ids in answers]


# What an allocator holds on to: a multiple of the activations, and some more. Fitted to runs on a CPU.
_PER_ACTIVATION, _FURTHER_BYTES = 1.05, 350_000_000


@dataclass(frozen=True)
class Forecast:
    tokens_per_row: int
    checkpointing: bool
    share_saved: float  # of the tokens, by computing shared prefixes once
    largest_row: list[Example]
    largest_row_tokens: int
    memory: dict[str, int]  # bytes on each device, by what takes them
    available: int
    checkpointed_layers: int = 0


def forecast(plan: Plan) -> Forecast:
    config, placement, shares = plan.config, plan.launch.placement, plan.launch.shares
    model = _skeleton(AutoModelForCausalLM, plan.source, config)
    trained, frozen = _parameters(model, plan)
    critics = 1 + (config.stage == "ppo" and config.critic == "separate")
    weights = critics * trained * placement.precision.master.itemsize
    memory = {
        "weights": int(shares.weights * (weights + frozen + _companions(plan, trained))),
        "gradients and optimizer": int(weights * (shares.gradients + 2 * shares.optimizer)),
    }
    room = budget.Memory(model, placement, sum(memory.values()), critics, plan.longest, _paths(model, plan))
    tokens, checkpointed = plan.fit(room)
    saved, largest, size = foresee_rows(plan, tokens)
    each = room.per_token(checkpointed, is_cautious=False)
    memory["activations"] = int(critics * size * each * _PER_ACTIVATION)
    if plan.source.quantization and plan.source.quantization.experts:
        memory["one layer's dequantized experts"] = (
            _layer_of_experts(model) * placement.precision.compute.itemsize
        )
    memory["program"] = _FURTHER_BYTES + psutil.Process().memory_info().rss * (placement.device.type == "cpu")
    available = budget.device_memory(placement.device)
    return Forecast(tokens, checkpointed > 0, saved, largest, size, memory, available, checkpointed)


def _paths(model: PreTrainedModel, plan: Plan) -> Paths:
    """Foresees the fast paths that the run will take if they pass their start-up comparison."""
    config, placement = plan.config, plan.launch.placement
    packs = config.packing and config.finetuning_type != "prefix" and not other_layer_types(model.config)
    kernels = kernel_choices(placement.attention, placement.device, placement.precision.compute)[0]
    has_liger = placement.liger and liger.runs_on(placement.device) and liger.NORM in liger_operators(model)
    is_whole = plan.launch.shares.weights == 1 and not placement.over_devices
    return paths_of(model, config, kernels if packs else (), has_liger, is_whole)


def _skeleton(kind: Any, source: ModelSource, config: Config) -> PreTrainedModel:
    with torch.device("meta"):
        model = kind.from_config(
            copy.deepcopy(source.config),
            attn_implementation="eager",
            trust_remote_code=config.trust_remote_code,
        )
    model.is_quantized = source.is_quantized
    return model


def _parameters(model: PreTrainedModel, plan: Plan) -> tuple[int, float]:
    """How many are trained, and the bytes of the others. A misspelt module is refused here too."""
    config, added = plan.config, 0
    model.requires_grad_(False)
    for module in text_modules(model).values():
        module.requires_grad_(config.finetuning_type == "full")
    if config.finetuning_type == "freeze":
        freeze(model, config, has_new_tokens=bool(config.new_special_tokens))
    elif config.finetuning_type == "lora":
        named, whole = lora.named_targets(model, config)
        layers = named.values() or set(_linear(model)) & set(text_modules(model).values())
        added = config.lora_rank * sum(
            sum(weight.shape) for each in layers for weight in each.parameters() if weight.ndim > 1
        )
        added += sum(weight.numel() for each in whole.values() for weight in each.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return trained + added, _frozen_bytes(model, plan.source, plan)


def _frozen_bytes(model: PreTrainedModel, source: ModelSource, plan: Plan) -> float:
    quantization = source.quantization
    packed = {layer.weight for layer in _linear(model)} if source.bits else set()
    if quantization and quantization.experts:
        packed.update(fused_experts(model).values())
    packed_size = quantization.bytes_per_weight if quantization else source.bits / 8
    size = plan.launch.placement.precision.compute.itemsize
    return sum(
        each.numel() * (packed_size if each in packed else size)
        for each in model.parameters()
        if not each.requires_grad
    )


def _layer_of_experts(model: PreTrainedModel) -> int:
    return max(sum(each.numel() for each in fused_experts(layer).values()) for layer in decoder_layers(model))


def _companions(plan: Plan, trained: int) -> float:
    """Bytes of the frozen models beside the trained one. An adapter on its base takes next to none."""
    config = plan.config
    total: float = trained * plan.launch.placement.precision.master.itemsize * plan.stage.copies_policy
    for flag, source in plan.stage.sources.items():
        shares_base = (
            config.trains_adapter
            and source.adapters
            and source.config.model_type == plan.source.config.model_type
        )
        if (
            flag != "model_name_or_path"
            and not shares_base
            and not getattr(config, f"{flag.split()[0]}_device")
        ):
            total += _frozen_bytes(_skeleton(AutoModel, source, config).requires_grad_(False), source, plan)
    return total


def _linear(model: PreTrainedModel) -> list[nn.Module]:
    return [
        each for each in model.modules() if lora.is_linear(each) and each is not model.get_output_embeddings()
    ]
