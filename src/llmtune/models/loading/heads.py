"""Finds the head of a reward model that another tool has saved."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import is_offline_mode, parse_safetensors_file_metadata, try_to_load_from_cache
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from llmtune.core.config.model_options import ModelOptions
from llmtune.core.file_names import REWARD_HEAD
from llmtune.models.loading.locations import Location, find_file, need_file, read_json, read_weights

# Other tools' wrappers put these before the language model's own keys.
WRAPPERS = {r"^pretrained_model\.": "", r"^rwtranr?sformer\.": ""}
_OF_A_HEAD = ("value_head.safetensors", "value_head.bin")
_OF_AN_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")


class Head(NamedTuple):
    weight: Tensor  # [outputs, size]
    bias: float
    score_stats: tuple[float, float] | None = None  # the mean and deviation, which only a run records


def find_head(locations: Sequence[Location], options: ModelOptions) -> Head | None:
    """Returns the head in the first location that has one, unless that is the critic of a PPO policy."""
    for at in locations:
        for files in _candidates(at, options):
            tensors = {
                match[1]: tensor
                for file in files
                for key, tensor in read_weights(file).items()
                if (match := REWARD_HEAD.fullmatch(key))
            }
            if "weight" not in tensors:
                continue
            if _logged_rewards(at, options):
                return None
            bias = tensors["bias"].flatten()[0].item() if "bias" in tensors else 0.0
            config = read_json(at, "config.json", options)
            stats = config if config.get("normalize_reward") else {}  # as OpenRLHF applies them
            mean, std = stats.get("mean", 0), stats.get("std", 1)
            return Head(tensors["weight"].float() / std, (bias - mean) / std)
    return None


def _candidates(at: Location, options: ModelOptions) -> Iterator[list[Path]]:
    """Yields each group of files that may hold a head. An index says which shards those are."""
    is_adapter = find_file(at, "adapter_config.json", options)
    for name in (*_OF_A_HEAD, *(_OF_AN_ADAPTER if is_adapter else ())):
        if file := find_file(at, name, options):
            yield [file]
    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if shards := read_json(at, f"{name}.index.json", options).get("weight_map"):
            names = {shard for key, shard in shards.items() if REWARD_HEAD.fullmatch(key)}
            yield [need_file(at, shard, options) for shard in names]
            return
        if name == SAFE_WEIGHTS_NAME and _is_headless_on_hub(at, options):
            return
        if file := find_file(at, name, options):
            yield [file]
            return


def _is_headless_on_hub(at: Location, options: ModelOptions) -> bool:
    """Reads only the header of a file that is not downloaded yet, since `llmtune check` needs no weights."""
    if not at.revision or is_offline_mode():
        return False
    if try_to_load_from_cache(at.name, SAFE_WEIGHTS_NAME, options.cache_dir, at.revision):
        return False
    try:
        header = parse_safetensors_file_metadata(
            at.name, SAFE_WEIGHTS_NAME, revision=at.revision, token=options.hub_token
        )
    except Exception:  # no such file, or no Hub: the download deals with both
        return False
    return not any(map(REWARD_HEAD.fullmatch, header.tensors))


def _logged_rewards(at: Location, options: ModelOptions) -> bool:
    """LLaMA-Factory saves a PPO policy just as it does a reward model, and only the log tells them apart."""
    return any(
        "reward" in step for step in read_json(at, "trainer_state.json", options).get("log_history", ())
    )
