"""Writes a model's safetensors files one tensor at a time. The library would need a whole file in memory."""

import copy
import json
import shutil
from collections.abc import Mapping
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
from llmtune.errors import UsageError

_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ALIGNMENT = 8
_SHARD_BYTES = 50e9  # as in transformers


def save_whole(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> dict[str, str]:
    """Saves what `save_pretrained` does, and returns the weights' digests, taken as they are written."""

    def write(tensors: Mapping[str, Tensor], file: BinaryIO) -> None:
        file.write(_header(tensors)[0])
        for tensor in tensors.values():
            file.write(_content(tensor))

    save_configs(model, folder, dtype)
    files = _assign_files(
        folder, revert_weight_conversion(model, compat.without_tied_copies(model)), _SHARD_BYTES
    )
    return {
        path.name: digests.while_writing(path, partial(write, tensors)) for path, tensors in files.items()
    }


def save_configs(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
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
    # With the widest types first, every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    split = split_state_dict_into_shards_factory(
        ordered,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,  # type: ignore[arg-type]
    )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    files = split.filename_to_tensors.items()
    return {folder / file: {name: tensors[name] for name in names} for file, names in files}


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
