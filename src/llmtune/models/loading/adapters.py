"""Loads and merges adapters, and tells their weights from the base's."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmtune.distributed.sharding import gathered, is_sharded, while_adapting
from llmtune.errors import UsageError, first_line
from llmtune.models.experts import adapting_experts, fused_experts
from llmtune.models.kernels.experts import factors_of, is_supported, is_transposed
from llmtune.models.kernels.lora import LoraGroup, is_plain_lora
from llmtune.models.loading.lineage import Adapter, Start
from llmtune.models.methods import stacking
from llmtune.models.modules import without_peft

_ROWS_AT_ONCE = 128


def load_adapter(model: PreTrainedModel, adapter: Adapter, trainable: bool = False) -> PeftModel:
    if adapter.embedding_rows:
        model.resize_token_embeddings(adapter.embedding_rows, mean_resizing=False)
    try:
        with while_adapting(model, adapter.config), adapting_experts(model):
            adapted = PeftModel.from_pretrained(
                model, adapter.file.parent, is_trainable=trainable, strict_adapter_check="error"
            )
        adapter.load_extension(adapted)
        return adapted
    except (ValueError, RuntimeError, KeyError) as error:
        problem = first_line(error)[:300]
        if sizes := re.search(r"size mismatch for (\S+):.*?(\[.*?\]).*?(\[.*?\])", str(error)):
            problem = f"its {sizes[1]} has the shape {sizes[2]}, and the model needs {sizes[3]}."
        raise UsageError(f"The adapter {adapter.at.name} does not fit this model: {problem}") from None


def stack_under(model: PeftModel, adapters: Sequence[Adapter]) -> None:
    for adapter in adapters:
        with _targets_as_written(model.get_base_model()), adapting_experts(model):
            if not stacking.attach_earlier(model, adapter.config, adapter.weights()):
                raise UsageError(f"The adapter {adapter.at.name} does not fit this model.")


@contextmanager
def _targets_as_written(model: PreTrainedModel) -> Iterator[None]:
    """In a mixture of experts, peft takes a `down_proj` that has an adapter already for a fused tensor.

    It has no switch for that, but goes by the model's type.
    """
    model_type = model.config.model_type
    if fused_experts(model):
        model.config.model_type = ""
    try:
        yield
    finally:
        model.config.model_type = model_type


def merge_all(model: PreTrainedModel, adapters: Sequence[Adapter]) -> PreTrainedModel:
    for adapter in adapters:
        model = merged(load_adapter(model, adapter))
    return model


def load_all(model: PreTrainedModel, adapters: Sequence[Adapter]) -> PreTrainedModel | PeftModel:
    """Loads the adapters frozen, and merges only those that cannot be stacked."""
    if not adapters:
        return model
    start = Start.continuing(adapters)
    start.refuse_to_merge(into_quantized=getattr(model, "is_quantized", False))
    adapted = load_adapter(merge_all(model, start.merged), adapters[-1])
    stack_under(adapted, start.stacked)
    return adapted


def merged(model: PeftModel) -> PreTrainedModel:
    base, head = model.get_base_model(), model.get_output_embeddings()
    head = head and _innermost(head)  # a classifier has none
    is_tied = head is not None and head.weight is _innermost(model.get_input_embeddings()).weight
    is_untied = is_tied and (
        head is not base.get_output_embeddings() or _is_wrapped(base.get_input_embeddings())
    )
    if is_untied:  # or merging into the embeddings would change lm_head, and the reverse
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and any(map(is_sharded, layer.parameters())):
            with gathered(layer.parameters(), to_change=True):
                layer.merge()
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "All adapters are already merged|Input and output|Model with `tie_word"
        )
        try:
            model.merge_and_unload()
        except (ValueError, NotImplementedError) as error:
            raise UsageError(f"peft cannot merge this adapter: {first_line(error)}") from None
    if is_untied:
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
        stays_tied = embedding.weight.equal(head.weight.to(embedding.weight))
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = stays_tied
        if stays_tied:
            head.weight = embedding.weight
    return base


@torch.no_grad()
def merge_layer(layer: nn.Module) -> None:
    """Does for one decoder layer what `merged` does for a model."""
    for name, child in list(layer.named_children()):
        if isinstance(child, ModulesToSaveWrapper):
            child = child.modules_to_save[child.active_adapters[0]]
        while isinstance(child, BaseTunerLayer):  # adapters on fused experts are nested
            if is_plain_lora(child) and type(child.base_layer) is nn.Linear:
                _add_update(child)
            elif isinstance(child, ParamWrapper) and is_supported(child.get_base_layer()):
                _add_expert_updates(child)
            else:
                child.merge()
            child = child.base_layer
        setattr(layer, name, child)
        merge_layer(child)


def _add_update(layer: Any) -> None:
    """Adds a few rows at a time in fp32. peft makes three fp32 copies of the matrix, and takes far longer."""
    down, (up,) = LoraGroup([layer]).factors(torch.float32)
    weight = layer.base_layer.weight
    for rows, factor in zip(weight.split(_ROWS_AT_ONCE), up.T.split(_ROWS_AT_ONCE), strict=True):
        rows.copy_(rows.float().addmm_(factor, down))


def _add_expert_updates(layer: ParamWrapper) -> None:
    """Adds one expert at a time, in fp32."""
    weights = layer.get_param() if is_transposed(layer.get_base_layer()) else layer.get_param().mT
    for weight, down, up in zip(weights, *factors_of(layer), strict=True):
        weight.copy_(weight.float().addmm_(down.T.float(), up.float()))


def base_weights(model: PreTrainedModel | PeftModel) -> dict[str, Tensor]:
    """Returns the base's weights, under the names that they have without an adapter."""
    base = without_peft(model)
    return {
        re.sub(r"\.(token_adapter|base_layer|original_module)", "", key): tensor
        for key, tensor in base.state_dict(keep_vars=True).items()
        if not re.search(r"\.(lora_|oft_|trainable_tokens_|modules_to_save)", key)
    }


def _is_wrapped(module: nn.Module) -> bool:
    return _innermost(module) is not module


def _innermost(module: nn.Module) -> Any:
    """Returns the base's own layer from inside peft's wrappers."""
    for name in ("token_adapter", "original_module", "base_layer"):
        if inner := dict(module.named_children()).get(name):
            return _innermost(inner)
    return module
