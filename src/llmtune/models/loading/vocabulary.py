"""Gives new tokens their rows, and makes sure that the model stops on the token that ends a completion."""

import copy
import functools
import logging
from collections.abc import Sequence

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from llmtune.core import compat
from llmtune.models.loading.source import ModelSource

logger = logging.getLogger(__name__)

# Tokens that never occurred in training all got the same updates, so their rows end up almost equal.
_SAME_ROW_COSINE = 0.999
_ROWS_AT_ONCE = 8192


def fit_vocabulary(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Grows the embeddings to hold every token, and returns the new ids."""
    size = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) <= size:
        return []
    logger.info("The embeddings grow from %d to %d rows, to hold every token.", size, len(tokenizer))
    rows = {name: table.num_embeddings for name, table in per_layer_tables(model).items()}
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for name, table in per_layer_tables(model).items():
        table.weight.data[rows[name] : size] = table.weight.data[0]  # Gemma 3n reads row 0 beyond its table
    for module, name in routing_tables(model, size):  # a new token takes the experts of the last one
        setattr(module, name, getattr(module, name)[torch.arange(len(tokenizer)).clamp(max=size - 1)])
    seed_tokens(model, grown := list(range(size, len(tokenizer))))
    return grown


def per_layer_tables(model: nn.Module) -> dict[str, nn.Embedding]:
    """Returns the embeddings that Gemma 3n and Gemma 4 have beside their first, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and name.endswith("embed_tokens_per_layer")
    }


def routing_tables(model: nn.Module, size: int) -> list[tuple[nn.Module, str]]:
    """Lists the buffers in which DeepSeek V4 looks a token's experts up. transformers does not grow them."""
    return [
        (module, name)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.ndim == 2 and len(buffer) == size and not buffer.is_floating_point()
    ]


def look_up_trained_rows(model: nn.Module) -> None:
    """peft copies a whole table to put the trained rows in, and Gemma 4's per-layer table has gigabytes."""
    for name, layer in model.named_modules():
        if isinstance(layer, TrainableTokensLayer) and "embed_tokens_per_layer" in name:
            layer.forward = functools.partial(_with_trained_rows, layer)


def _with_trained_rows(layer: TrainableTokensLayer, ids: Tensor) -> Tensor:
    embedded = layer.base_layer(ids)
    for adapter in () if layer.disable_adapters or layer.merged else layer.active_adapters:
        if adapter in layer.trainable_tokens_delta:
            matches = ids[..., None] == ids.new_tensor(layer.token_indices[adapter])
            rows = layer.trainable_tokens_delta[adapter].to(embedded.dtype)[matches.byte().argmax(-1)]
            scaled = rows * layer.base_layer.embed_scale.to(rows.dtype)
            embedded = scaled.where(matches.any(-1, keepdim=True), embedded)
    return embedded


@torch.no_grad()
def seed_tokens(model: PreTrainedModel, ids: list[int]) -> None:
    """A new token starts as the mean of those before it, and so is neither likely nor strange."""
    for weight in _token_matrices(model) if ids else ():
        weight[[token for token in ids if token < len(weight)]] = weight[: min(ids)].mean(0)


def seed_end_token(model: PreTrainedModel, end_id: int, eos_id: int | None, is_new: bool) -> None:
    """An end token that was never trained starts as a copy of the one that was, and so works at once."""
    head = model.get_output_embeddings().weight
    if eos_id is not None and (is_new or _never_trained(head, end_id)):
        with torch.no_grad():
            for weight in _token_matrices(model):
                weight[end_id : end_id + 1] = weight[eos_id]


def saved_stops(source: ModelSource, end_ids: Sequence[int]) -> list[int]:
    return list(dict.fromkeys([*end_ids, *source.stops]))


def generation_config(source: ModelSource, end_ids: Sequence[int]) -> GenerationConfig:
    generation = copy.deepcopy(source.generation)
    generation.eos_token_id = saved_stops(source, end_ids) or None
    compat.detach_from_model_config(generation)
    if generation.pad_token_id is None or generation.pad_token_id < 0:
        pad = source.tokenizer.pad_token_id
        generation.pad_token_id = source.tokenizer.eos_token_id if pad is None else pad
    if not generation.do_sample:
        # transformers loads a config that has sampling settings without sampling, but refuses to save it.
        for name in ("temperature", "top_p", "top_k", "min_p", "typical_p"):
            if getattr(generation, name) is not None:
                logger.info("Leaving %s out of generation_config.json: it does not sample.", name)
                setattr(generation, name, None)
    return generation


def _token_matrices(model: PreTrainedModel) -> list[Tensor]:
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    per_layer = [table.weight for table in per_layer_tables(model).values()]
    return [embedding, *per_layer] if embedding is head else [embedding, head, *per_layer]


@torch.no_grad()
def _never_trained(weight: Tensor, token: int) -> bool:
    row = weight[token].float()
    chunks = weight.split(_ROWS_AT_ONCE)
    twins = sum(
        (torch.cosine_similarity(chunk.float(), row[None]) > _SAME_ROW_COSINE).sum() for chunk in chunks
    )
    return bool(twins > 1 or row.norm() < 1e-3 * chunks[0].float().norm(dim=1).median())
