"""Finds the head of a reward model that another tool has saved."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from llmtune.config.model_options import ModelOptions
from llmtune.models.loading.locations import Location, find_file, read_json, read_weights, weight_files

# In turn, these are the names of trl and LLaMA-Factory, DeepSpeed-Chat, OpenRLHF, Safe RLHF and transformers.
HEAD = re.compile(
    r"(?:base_model\.model\.)?(?:v_head\.summary|v_head|value_head|score_head|score)\.(weight|bias)"
)
# Those tools' wrappers put these before the language model's own keys.
WRAPPERS = {r"^pretrained_model\.": "", r"^rwtranr?sformer\.": ""}
_BESIDE_AN_ADAPTER = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "pytorch_model.bin",
)


class Head(NamedTuple):
    weight: Tensor  # [outputs, size]
    bias: float


def find_head(places: Sequence[Location], options: ModelOptions) -> Head | None:
    """Returns the head in the first of these places that has one."""
    for at in places:
        for file in _files(at, options):
            found = {
                match[1]: each for key, each in read_weights(file).items() if (match := HEAD.fullmatch(key))
            }
            if "weight" in found:
                bias = found["bias"].flatten()[0].item() if "bias" in found else 0.0
                stored = read_json(at, "config.json", options)
                stats = stored if stored.get("normalize_reward") else {}  # as OpenRLHF applies them
                mean, std = stats.get("mean", 0), stats.get("std", 1)
                return Head(found["weight"].float() / std, (bias - mean) / std)
    return None


def _files(at: Location, options: ModelOptions) -> Iterator[Path]:
    is_adapter = find_file(at, "adapter_config.json", options)
    for name in ("value_head.safetensors", "value_head.bin", *(_BESIDE_AN_ADAPTER if is_adapter else ())):
        yield from filter(None, [find_file(at, name, options)])
    if not is_adapter:  # a head comes last
        yield from (file for file in reversed(weight_files(at, options)) if file.suffix != ".json")
