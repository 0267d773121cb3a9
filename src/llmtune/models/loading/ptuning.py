"""Reads a checkpoint of ChatGLM's own P-tuning v2 scripts as a peft prefix."""

import hashlib

import torch
from peft import PrefixTuningConfig
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from llmtune.core.config.model_options import ModelOptions
from llmtune.errors import UsageError
from llmtune.models.families import quirks_of
from llmtune.models.loading.lineage import Adapter, write_adapter
from llmtune.models.loading.locations import Location, read_weights, weight_files

_ENCODER = "transformer.prefix_encoder."


def read_ptuning(at: Location, config: PreTrainedConfig, options: ModelOptions) -> Adapter:
    quirks = quirks_of(config)
    if not quirks.takes_ptuning:
        raise UsageError(f"--ptuning_checkpoint is for ChatGLM, and this is a {config.model_type} model.")
    table, layers = _table(at, options), config.num_hidden_layers
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    if table.shape[1] != (needed := 2 * layers * heads * size):
        raise UsageError(
            f"The prefix in {at.name} has {table.shape[1]} numbers a token, and this model needs {needed}. "
            "Was it trained on another ChatGLM?"
        )
    quirks.adjust_ptuning_keys(table.view(len(table), layers, 2, heads, size)[:, :, 0])
    settings = PrefixTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=len(table),
        num_layers=layers,
        num_attention_heads=heads,
        token_dim=heads * size,
        num_transformer_submodules=1,
    )
    file = write_adapter(settings, weights := {"prompt_embeddings": table})
    return Adapter(at, settings, file, list(weights), hashlib.sha256(file.read_bytes()).hexdigest(), [])


def _table(at: Location, options: ModelOptions) -> Tensor:
    """Returns each position's keys and values. A projection is applied once, as it depends on no input."""
    files = (file for file in weight_files(at, options) if file.suffix != ".json")
    weights = {
        key.removeprefix(_ENCODER): weight.to(torch.float32, copy=True)
        for file in files
        for key, weight in read_weights(file).items()
        if key.startswith(_ENCODER)
    }
    if (table := weights.get("embedding.weight")) is None:
        raise UsageError(f"{at.name} is no P-tuning checkpoint: it has no {_ENCODER}embedding.weight.")
    if "trans.0.weight" in weights:
        inner = linear(table, weights["trans.0.weight"], weights["trans.0.bias"]).tanh()
        table = linear(inner, weights["trans.2.weight"], weights["trans.2.bias"])
    return table
