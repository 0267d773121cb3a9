"""Writes a model's safetensors files one tensor at a time. The library would need a whole file in memory."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmtune.errors import UsageError

_TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ALIGNMENT = 8


class Shards:
    """Lays the files out from the shapes and types of the `planned` tensors, which then come in any order."""

    def __init__(self, folder: Path, planned: Mapping[str, Tensor], shard_bytes: float) -> None:
        self.size = total = sum(tensor.nbytes for tensor in planned.values())
        if total > (free := shutil.disk_usage(folder).free):
            raise UsageError(
                f"The export needs {total / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free."
            )
        shards = _divided(planned, shard_bytes)
        self._places: dict[str, tuple[Path, int]] = {}
        for number, tensors in enumerate(shards, 1):
            suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            self._write_header(folder / f"model{suffix}.safetensors", tensors)
        if len(shards) > 1:
            files = {name: file.name for name, (file, _) in self._places.items()}
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def write(self, name: str, tensor: Tensor) -> None:
        path, offset = self._places.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)

    @property
    def unwritten(self) -> list[str]:
        return list(self._places)

    def _write_header(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        header: dict[str, Any] = {}
        end = 0
        # With the widest types first, every tensor is aligned.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
            start, end = end, end + tensor.nbytes
            header[name] = {
                "dtype": _TYPES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        size = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._places |= {name: (path, size + entry["data_offsets"][0]) for name, entry in header.items()}


def _divided(tensors: Mapping[str, Tensor], shard_bytes: float) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = []
    used = 0
    for name, tensor in tensors.items():
        if not shards or used + tensor.nbytes > shard_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    return shards
