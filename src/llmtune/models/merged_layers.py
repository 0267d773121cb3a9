"""Reads a model in training as a plain checkpoint, one layer at a time, and leaves it as it is."""

import copy
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from llmtune.distributed.fsdp_weights import is_4_bit, keeping_4_bit_weights
from llmtune.distributed.sharding import gathered, layers_of
from llmtune.models.loading.adapters import merge_layer
from llmtune.models.modules import without_peft

_ROWS_AT_ONCE = 2048


class MergedLayers:
    def __init__(self, lm: PreTrainedModel | PeftModel, dtype: torch.dtype) -> None:
        self._model, self._dtype = without_peft(lm), dtype
        self._is_tied = _is_tied(self._model)

    def save_config(self, folder: Path) -> None:
        model, config = self._model, copy.deepcopy(self._model.config)
        config.dtype, config.architectures = self._dtype, [type(model).__name__]
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = self._is_tied
        vars(config).pop("quantization_config", None)
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)

    def __iter__(self) -> Iterator[Callable[[], dict[str, Tensor]]]:
        """Gathers each layer in turn, and yields a function that copies it to the host.

        Every rank must iterate to the end. What lies outside the layers comes first.
        """
        model, layers = self._model, layers_of(self._model)
        paths = {module: f"{path}." for path, module in model.named_modules()}
        inside = {weight for layer in layers for weight in layer.parameters()}
        with gathered(weight for weight in model.parameters() if weight not in inside):
            tied = [model.get_output_embeddings()] if self._is_tied else []
            yield partial(self._read, model, "", {*layers, *tied})
        for layer in layers:
            with gathered(layer.parameters()):
                yield partial(self._read, layer, paths[layer], ())

    @torch.no_grad()
    def _read(self, module: nn.Module, prefix: str, skipped: Collection[nn.Module]) -> dict[str, Tensor]:
        # Vectors keep their type, because some, such as a router's bias, need fp32.
        tensors = {
            name: tensor.detach().to(self._dtype if tensor.ndim > 1 else tensor.dtype)
            for name, tensor in self._tensors(module, prefix, skipped)
        }
        stored = revert_weight_conversion(self._model, tensors)
        return {name: tensor.contiguous().to("cpu", copy=True) for name, tensor in stored.items()}

    def _tensors(
        self, module: Any, prefix: str, skipped: Collection[nn.Module]
    ) -> Iterator[tuple[str, Tensor]]:
        if module in skipped:
            return
        if isinstance(module, ModulesToSaveWrapper):
            yield from self._tensors(module.modules_to_save[module.active_adapters[0]], prefix, skipped)
        elif isinstance(module, TrainableTokensWrapper):
            yield from self._tensors(module.token_adapter, prefix, skipped)
        elif _is_quantized_linear(module):
            yield from self._dequantized(module, prefix)
        elif isinstance(module, BaseTunerLayer):
            yield from self._tensors(_merged_copy(module), prefix, skipped)
        else:
            state = module.state_dict(keep_vars=True)
            yield from ((prefix + name, tensor) for name, tensor in state.items() if "." not in name)
            for name, child in module.named_children():
                yield from self._tensors(child, f"{prefix}{name}.", skipped)

    def _dequantized(self, layer: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        """Applies the layer to the identity, which suits any format and adapter: W' = f(I) - f(0)."""
        base = _base_of(layer)
        device, inputs = next(iter(base.state_dict().values())).device, base.in_features
        columns = torch.arange(inputs, device=device)
        with keeping_4_bit_weights(), torch.autocast(device.type, self._dtype, self._dtype != torch.float32):
            bias = layer(torch.zeros(1, inputs, dtype=self._dtype, device=device))[0]
            one_hot = ((rows[:, None] == columns).to(self._dtype) for rows in columns.split(_ROWS_AT_ONCE))
            weight = torch.cat([layer(rows) - bias for rows in one_hot])
        yield f"{prefix}weight", weight if getattr(base, "source_cls", None) is Conv1D else weight.T
        if base.bias is not None:
            yield f"{prefix}bias", bias


def _merged_copy(layer: nn.Module) -> nn.Module:
    """Copies the values alone, and not what ties a weight to its shards."""
    copies = {id(weight): nn.Parameter(weight.data.clone(), False) for weight in layer.parameters()}
    holder = nn.Sequential(copy.deepcopy(layer, copies))
    merge_layer(holder)
    return holder[0]


def _base_of(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def _is_quantized_linear(module: nn.Module) -> bool:
    base = _base_of(module)
    weight: Any = getattr(base, "weight", None)
    is_plain = isinstance(weight, Tensor) and weight.is_floating_point() and not is_4_bit(weight)
    return hasattr(base, "in_features") and not is_plain


def _is_tied(model: PreTrainedModel) -> bool:
    """An adapter on the embeddings or on lm_head unties them, except that trained tokens go into both."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        return head.token_adapter.tied_adapter is not None
    is_adapted = any(isinstance(part, BaseTunerLayer | TrainableTokensWrapper) for part in (embedding, head))
    return not is_adapted and head.weight is embedding.weight
