"""Writes a model's safetensors files one tensor at a time. The library would need a whole file in memory."""

import copy
import itertools
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from llmtune.core import compat, digests
from llmtune.distributed import sharding
from llmtune.errors import UsageError

_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_SPARE = "spare"  # stands among the layers' prefixes
_ALIGNMENT = 8
_SHARD_BYTES = 50e9  # as in transformers


def save_whole(
    model: PreTrainedModel,
    folder: Path,
    dtype: torch.dtype,
    spare: Mapping[str, Tensor],
    weights: Mapping[str, Tensor] | None = None,
) -> dict[str, str]:
    """Saves what `save_pretrained` does, and returns the weights' digests, taken as they are written.

    Sharded weights are fetched a layer at a time, because some models' files join several of a layer.
    The `spare` weights of the base have their stored names already.
    """
    layers = defaultdict[str, dict[str, Tensor]](dict)
    for name, weight in compat.without_tied_copies(model, weights).items():
        layers[match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""][name] = weight

    def as_stored(layer: str, read: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        if layer == _SPARE:
            return dict(spare)
        return revert_weight_conversion(model, {name: read(weight) for name, weight in layers[layer].items()})

    planned = {layer: as_stored(layer, sharding.as_meta) for layer in (_SPARE, *layers)}
    layer_of = {name: layer for layer, tensors in planned.items() for name in tensors}

    def write(tensors: Mapping[str, Tensor], file: BinaryIO) -> None:
        file.write(_header(tensors)[0])
        for layer, names in itertools.groupby(tensors, layer_of.__getitem__):
            stored = as_stored(layer, sharding.fetch)
            for name in names:
                file.write(_content(stored.pop(name)))

    save_configs(model, folder, dtype)
    files = _assign_files(
        folder, {name: planned[layer][name] for name, layer in layer_of.items()}, _SHARD_BYTES
    )
    return {
        path.name: digests.while_writing(path, partial(write, tensors)) for path, tensors in files.items()
    }


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Does what safetensors' `save_file` does, and fetches sharded weights one at a time."""
    ordered = _widest_first(tensors)
    with path.open("wb") as file:
        file.write(_header({name: sharding.as_meta(tensor) for name, tensor in ordered.items()})[0])
        file.writelines(_content(sharding.fetch(tensor)) for tensor in ordered.values())


def save_configs(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


class Shards:
    """Lays the files out from the shapes and types of the `planned` tensors, which then come in any order."""

    def __init__(self, folder: Path, planned: Mapping[str, Tensor], shard_bytes: float) -> None:
        self.size = sum(tensor.nbytes for tensor in planned.values())
        if self.size > (free := shutil.disk_usage(folder).free):
            raise UsageError(f"The weights need {self.size / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free.")
        self.unwritten: dict[str, tuple[Path, int]] = {}
        for path, tensors in _assign_files(folder, planned, shard_bytes).items():
            header, offsets = _header(tensors)
            path.write_bytes(header)
            self.unwritten |= {name: (path, offset) for name, offset in offsets.items()}

    def write(self, name: str, tensor: Tensor) -> None:
        path, offset = self.unwritten.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(_content(tensor))


def _assign_files(
    folder: Path, tensors: Mapping[str, Tensor], shard_bytes: float
) -> dict[Path, dict[str, Tensor]]:
    """Returns each file's tensors in their order, and writes the index if there are several files."""
    split = split_state_dict_into_shards_factory(
        _widest_first(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,  # type: ignore[arg-type]
    )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    files = split.filename_to_tensors.items()
    return {folder / file: {name: tensors[name] for name in names} for file, names in files}


def _widest_first(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In this order, every tensor is aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Returns the start of a file, and where in the file each tensor begins."""
    entries: dict[str, Any] = {}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def _content(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
