"""Finds the spare weights of a base: those that its files hold, and that transformers does not load.

Multi-token prediction layers are the usual case. Servers use them, so every saved model has them too.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from llmtune.core.file_names import REWARD_HEAD
from llmtune.models.loading.heads import WRAPPERS
from llmtune.models.loading.layered import skeleton
from llmtune.models.loading.locations import read_weights, weight_files
from llmtune.models.loading.quantization import stored_format
from llmtune.models.loading.source import ModelSource

_COMPUTED = re.compile(r"(inv_freq|position_ids|attn\.bias|masked_bias)$")  # buffers that older files hold
_TOKEN_TABLE = re.compile("embed|head")


def stored_weights(source: ModelSource) -> dict[str, Tensor]:
    """Maps the base's files into memory, which reads none of the weights yet."""
    if not source.base or source.in_memory is not None or source.options.train_from_scratch:
        return {}
    files = (file for file in weight_files(source.base, source.options) if file.suffix != ".json")
    return {name: weight for file in files for name, weight in read_weights(file).items()}


def spare_weights(source: ModelSource) -> dict[str, Tensor]:
    """Returns them under their stored names. Their tables grow with the tokenizer, as the model's own do."""
    # A classifier or a language model that was cut out of its base has a config without the other parts.
    if source.is_classifier or source.nesting or not (stored := stored_weights(source)):
        return {}
    model = skeleton(source.kind, source.config, source.options.trust_remote_code)
    loaded, modules = model.state_dict(), dict(model.named_modules())
    rules = get_model_conversion_mapping(model, key_mapping=WRAPPERS)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if not isinstance(rule, WeightRenaming)]
    is_quantized = bool(stored_format(source.config))

    def is_loaded(key: str) -> bool:
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, loaded)
        return name in loaded or key in loaded or (is_quantized and _encodes_weight(name, modules))

    size = source.config.get_text_config().vocab_size
    return {
        key: _grown(weight, size, len(source.tokenizer)) if _TOKEN_TABLE.search(key) else weight
        for key, weight in stored.items()
        if not (is_loaded(key) or _COMPUTED.search(key) or REWARD_HEAD.fullmatch(key))
    }


def _encodes_weight(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Tells whether the key lies under a module with weights, as a quantized weight's codes and scales do."""
    while name not in modules:
        name = name.rpartition(".")[0]
    return bool(list(modules[name].parameters(recurse=False)))


def _grown(table: Tensor, size: int, tokens: int) -> Tensor:
    if table.shape[:1] != (size,) or tokens <= size:
        return table
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.repeat_interleave(tokens - size, 0)])
