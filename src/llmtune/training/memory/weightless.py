"""Builds the model of a planned run without weights, and counts the bytes that they would take."""

from dataclasses import replace
from typing import cast

import torch
from peft import PeftModel, get_peft_model
from torch import nn
from transformers import AutoModel, PreTrainedModel

from llmtune.core import collector, console
from llmtune.models.experts import adapting_experts, fused_experts
from llmtune.models.loading.layered import skeleton
from llmtune.models.loading.loader import switch_off_dropout
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.lora import Lora
from llmtune.models.methods.targets import is_linear
from llmtune.models.modules import without_peft
from llmtune.training.plan import Plan

_STORED_SCALES = 1 / 16  # bytes for each weight of a quantized checkpoint, at most


@collector.paused()
def trained_model(plan: Plan) -> PreTrainedModel | PeftModel:
    """Returns the model on the meta device, as the tuning method leaves it."""
    source, method = plan.source, plan.tuning.method
    model = skeleton(source.kind, source.config, source.options.trust_remote_code).requires_grad_(False)
    if plan.config.disable_dropout:
        switch_off_dropout(model)
    with torch.device("meta"), console.quiet():
        if len(source.tokenizer) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(source.tokenizer), mean_resizing=False)
        if method.prefix_length:  # it is too small to matter, but its gradient passes through every layer
            model.enable_input_require_grads()
            return model
        if isinstance(method, Lora) and not plan.tuning.is_new_adapter:
            continued, in_memory = method.start.continued, cast(PeftModel, source.in_memory)
            lora = continued.config if continued else in_memory.active_peft_config
            with adapting_experts(model):
                return get_peft_model(model, replace(lora, inference_mode=False))
        return method.apply(model, source.tokenizer.convert_tokens_to_ids(plan.config.new_special_tokens))


def frozen_model(source: ModelSource) -> PreTrainedModel:
    kind = AutoModel if source.is_classifier else source.kind
    return skeleton(kind, source.config, source.options.trust_remote_code).requires_grad_(False)


def packed_weights(model: PreTrainedModel | PeftModel, source: ModelSource) -> set[nn.Parameter]:
    """Returns the weights that are quantized."""
    if not source.bits:
        return set()
    base = without_peft(model)
    head = base.get_output_embeddings()
    spared = set(head.parameters()) if head else set()
    weights = {layer.weight for layer in base.modules() if is_linear(layer)}
    if source.stays_as_stored or (source.quantization and source.quantization.experts):
        weights.update(fused_experts(base).values())
    return {weight for weight in weights - spared if not weight.requires_grad}


def weight_sizes(
    model: PreTrainedModel | PeftModel, source: ModelSource, frozen: torch.dtype, trained: torch.dtype
) -> dict[nn.Parameter, float]:
    """Returns each weight's bytes."""
    packed = packed_weights(model, source)
    packed_size = (
        source.quantization.bytes_per_weight if source.quantization else source.bits / 8 + _STORED_SCALES
    )

    def item_size(weight: nn.Parameter) -> float:
        return packed_size if weight in packed else (trained if weight.requires_grad else frozen).itemsize

    return {weight: weight.numel() * item_size(weight) for weight in model.parameters()}
