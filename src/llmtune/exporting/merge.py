"""Merges a run's adapters into its base, and saves the result."""

import shutil
from pathlib import Path

import torch

from llmtune.distributed.precision import cast
from llmtune.exporting.reward import as_classifier
from llmtune.exporting.trained import Trained
from llmtune.models.loading.adapters import merge_all
from llmtune.models.loading.loader import load_base
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.quantization import dequantize
from llmtune.models.loading.vocabulary import fit_vocabulary, generation_config

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def save_merged(trained: Trained, dtype: torch.dtype, folder: Path) -> None:
    source, config = trained.source, trained.config
    model = load_base(source, trained.placement, trained.dtype)
    if source.is_quantized:
        dequantize(model)
    # In the wider of the two types, so that each sum is rounded only once.
    cast(model.parameters(), torch.promote_types(trained.dtype, dtype))
    fit_vocabulary(model, source.tokenizer)
    model = merge_all(model, source.adapters)
    cast(model.parameters(), dtype)

    model.generation_config = generation_config(source, [])
    if stops := source.stops:  # some servers read them here
        model.config.eos_token_id = stops if len(stops) > 1 else stops[0]
    if trained.is_reward:
        model = as_classifier(model, trained.value_head(model), trained.renderer)
    model.save_pretrained(folder, max_shard_size=int(config.export_size * 1e9))
    source.tokenizer.save_pretrained(folder)
    if source.origin and model.config.get_text_config() is not model.config:
        for file in filter(None, (find_file(source.origin, name, config) for name in _PROCESSOR_FILES)):
            shutil.copy(file, folder)
