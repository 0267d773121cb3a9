"""Holds a model with one decoder layer in memory at a time, and reads each from the files when it is needed.

transformers still does the loading, with its renaming, fusing and quantizing. It is only given a model from
which the other layers are left out, and so never reads their weights.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel

from llmtune.models.modules import decoder_layers

_NUMBERS_AT_ONCE = 100_000_000  # small layers are read together, because each load builds the model anew


class LeftOut(nn.Module):
    """Stands in the place of a layer, and keeps it out of the model's tree."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = lambda: layer

    def __getattr__(self, name: str) -> Any:
        """Gemma 4 looks into its layers as it is built."""
        return getattr(self.layer(), name)


def without_left_out(model: nn.Module, keys: Collection[str]) -> list[str]:
    """Drops the keys of the layers that are left out. Files may have them without the model's prefix."""
    paths = (name.split(".")[-2:] for name, module in model.named_modules() if isinstance(module, LeftOut))
    if not (pattern := "|".join(rf"(^|\.){parent}\.{index}\." for parent, index in paths)):
        return list(keys)
    return [key for key in keys if not re.search(pattern, key)]


def skeleton(kind: Any, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Builds a model without weights."""
    with torch.device("meta"):
        options = {"attn_implementation": "eager", "trust_remote_code": trust_remote_code}
        return kind.from_config(copy.deepcopy(config), **options)


class LayeredModel:
    """`model` has all of its modules, and an adapter can be put on it. Its layers' weights are empty.

    `load` returns the model as `from_pretrained` does. Without a `skeleton`, all of it stays in memory.
    Layers that are slow to load can be kept in a `spool` folder for the next reader.
    """

    def __init__(
        self, load: Callable[[], PreTrainedModel], skeleton: PreTrainedModel | None, spool: Path | None = None
    ) -> None:
        self._load, self._spool = load, spool
        layers = list(decoder_layers(skeleton)) if skeleton and _has_separate_layers(skeleton) else []
        self._kinds = set(map(type, layers))
        largest = max((sum(weight.numel() for weight in layer.parameters()) for layer in layers), default=1)
        self._layers_at_once = max(_NUMBERS_AT_ONCE // largest, 1)
        self._read_ahead: dict[str, dict[str, Tensor]] = {}
        self.model = self._load_with(range(0))
        self.layers = {
            path: module.layer() for path, module in self.model.named_modules() if isinstance(module, LeftOut)
        }
        # An adapter wraps these modules and changes their paths, but they stay the owners of their tensors.
        self._owners = {path: _owners_in(layer) for path, layer in self.layers.items()}
        self.shapes = {path: layer.state_dict() for path, layer in self.layers.items()}  # on the meta device
        for path, layer in self.layers.items():
            self._empty(path)
            self.model.set_submodule(path, layer)

    @contextmanager
    def holding(self, path: str) -> Iterator[nn.Module]:
        """Gives a layer its weights for the length of the block."""
        for name, tensor in self._read(path).items():
            _assign(*self._owners[path][name], tensor)
        try:
            yield self.layers[path]
        finally:
            self._empty(path)

    @contextmanager
    def without_layers(self) -> Iterator[None]:
        """Takes the layers out for the block, so that the rest of the model can be changed by itself."""
        for path, layer in self.layers.items():
            self.model.set_submodule(path, LeftOut(layer))
        try:
            yield
        finally:
            for path, layer in self.layers.items():
                self.model.set_submodule(path, layer)

    def _read(self, path: str) -> dict[str, Tensor]:
        file = self._spool / f"{path}.safetensors" if self._spool else None
        if file and file.exists():
            return load_file(file, str(self.model.device))
        if path not in self._read_ahead:
            first = int(path.rpartition(".")[2])
            modules = dict(self._load_with(range(first, first + self._layers_at_once)).named_modules())
            loaded = (name for name in self.layers if not isinstance(modules[name], LeftOut))
            self._read_ahead = {name: _tensors_in(modules[name]) for name in loaded}
        tensors = self._read_ahead.pop(path)
        if file:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
        return tensors

    def _load_with(self, indices: range) -> PreTrainedModel:
        def leave_out(parent: nn.Module, name: str, module: nn.Module) -> nn.Module | None:
            is_layer = isinstance(parent, nn.ModuleList) and type(module) in self._kinds
            return LeftOut(module) if is_layer and int(name) not in indices else None

        verbosity = transformers.logging.get_verbosity()
        if self._kinds:  # transformers would warn of what is missing
            transformers.logging.set_verbosity_error()
        try:
            with register_module_module_registration_hook(leave_out):  # type: ignore[arg-type]
                return self._load()
        finally:
            transformers.logging.set_verbosity(verbosity)

    def _empty(self, path: str) -> None:
        """Leaves one zero for each tensor. On the meta device, peft would drop the adapter's weights too."""
        for module, name in self._owners[path].values():
            tensor = getattr(module, name)
            _assign(
                module, name, torch.zeros((), dtype=tensor.dtype, device=self.model.device).expand_as(tensor)
            )


def _has_separate_layers(model: PreTrainedModel) -> bool:
    """Tells whether no weight is tied into a layer, as Zamba's shared blocks are."""
    return not any(re.search(r"\.\d+\.", key) for key in model.all_tied_weights_keys)


def _tensors_in(layer: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}


def _owners_in(layer: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    parts = {name: name.rpartition(".") for name in _tensors_in(layer)}
    return {name: (layer.get_submodule(path), attribute) for name, (path, _, attribute) in parts.items()}


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    is_weight = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_weight else tensor)
