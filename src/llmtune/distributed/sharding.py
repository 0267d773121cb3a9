"""Makes weights that ZeRO-3 has sharded usable outside DeepSpeed's engine. Whole ones are left as they are.

Every rank must enter these contexts together.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from peft import PeftConfig
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from llmtune.core import compat
from llmtune.distributed.mesh import mesh
from llmtune.errors import Stopped, UsageError

Module = TypeVar("Module", bound=nn.Module)


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id")


def size_of(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())


@contextmanager
def while_loading(zero3: Mapping[str, Any] | None) -> Iterator[None]:
    """Has transformers shard what it loads in here, and not, say, a model that a reward function loads."""
    switch = HfDeepSpeedConfig(dict(zero3)) if zero3 else None  # on for as long as it is referred to
    try:
        yield
    finally:
        if switch:
            unset_hf_deepspeed_config()


def while_adapting(model: nn.Module, adapter: PeftConfig) -> AbstractContextManager[None]:
    """DoRA starts from the weights, which peft gathers only while transformers' switch is on."""
    gathers = getattr(adapter, "use_dora", False) and any(map(is_sharded, model.parameters()))
    return while_loading({"zero_optimization": {"stage": 3}} if gathers else None)


def unshard_outside_layers(model: nn.Module) -> None:
    """Gathers the embeddings, lm_head and all else outside the layers, for the loader to work on."""
    inside = {weight for layer in layers_of(model) for weight in layer.parameters()}
    outside = [weight for weight in model.parameters() if is_sharded(weight) and weight not in inside]
    _substitute(model, {weight: _full_copy(weight) for weight in outside})


def shard_outside_layers(model: nn.Module) -> None:
    """Shards the weights outside the layers again, for a model that no engine will take."""
    sharded: Any = next(filter(is_sharded, model.parameters()), None)
    if sharded is not None:
        sharded.convert_to_zero_parameters(
            [weight for weight in model.parameters() if weight.dtype == sharded.dtype]
        )


def copy_tree(model: Module, keep: Iterable[object]) -> Module:
    """Returns a deep copy that shares the objects in `keep` with the original."""
    copies: dict[int, Any] = {id(shared): shared for shared in keep}
    for weight in model.parameters():
        if is_sharded(weight) and id(weight) not in copies:
            copies[id(weight)] = _full_copy(weight)
            weight.convert_to_zero_parameters([copies[id(weight)]])  # type: ignore[attr-defined]
    return copy.deepcopy(model, copies)


@contextmanager
def gathered(weights: Iterable[Tensor], to_change: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        if absent := list(filter(_is_absent, weights)):
            from deepspeed import zero

            stack.enter_context(zero.GatheredParameters(absent, modifier_rank=0 if to_change else None))
        yield


@contextmanager
def runnable(*models: nn.Module) -> Iterator[None]:
    """Gathers each layer while it runs. Ranks may make any calls, and any number of them.

    All ranks gather the lowest-numbered layer that one is waiting for. So a rank that starts a new pass
    catches up with the others, and one that has finished keeps serving them until they have too.
    """
    layers = [
        layer for model in models for layer in layers_of(model) if any(map(_is_absent, layer.parameters()))
    ]
    inside = {weight for layer in layers for weight in layer.parameters()}
    running = ExitStack()

    def wait_for_turn(number: int) -> None:
        while (requested := mesh.all_reduce_min(number)) != number:
            with gathered(layers[requested].parameters()):
                pass

    def serve_until_all_finish() -> None:
        if layers:
            wait_for_turn(len(layers))

    def fetch(number: int, layer: nn.Module, _: object) -> None:
        wait_for_turn(number)
        running.enter_context(gathered(layer.parameters()))

    outside = (weight for model in models for weight in model.parameters() if weight not in inside)
    with gathered(outside), ExitStack() as hooks:
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(fetch, number)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: running.close(), always_call=True))
        try:
            yield
        except (UsageError, Stopped):  # it goes to the other ranks, once they have been served
            serve_until_all_finish()
            raise
        serve_until_all_finish()


def gathering_in_backward() -> torch.autograd.graph.saved_tensors_hooks:
    """Gathers weights in a backward pass through `runnable` layers. Every rank must make the same pass."""

    def pack(tensor: Tensor) -> Any:
        weight = compat.base_of_view(tensor)
        if not is_sharded(weight):
            return tensor.detach()
        return weight, tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight, shape, stride, offset = packed
        with gathered([weight]):
            return weight.data.as_strided(shape, stride, weight.storage_offset() + offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def reshard(model: nn.Module) -> None:
    """Shards again, because FSDP keeps gathered 16-bit copies after a pass that has no backward."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def whole_on_host(model: nn.Module, weights: Iterable[nn.Parameter], writes: bool) -> Iterator[None]:
    """Gathers ZeRO-3 or FSDP weights on the host for saving. A device holds only one of them at a time."""
    copies = {}
    for weight in weights:
        if is_sharded(weight) or isinstance(weight, DTensor):
            full = _full_copy(weight)
            if writes:
                copies[weight] = nn.Parameter(full.cpu(), weight.requires_grad)
    _substitute(model, copies)
    try:
        yield
    finally:
        _substitute(model, {full: weight for weight, full in copies.items()})


def local_shard(weight: Any) -> Tensor:
    """Returns the part of a weight that this rank holds. Under ZeRO-3 with NVMe offload, that is nothing."""
    if is_sharded(weight):
        return weight.ds_tensor
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _is_absent(weight: Any) -> bool:
    return is_sharded(weight) and weight.ds_status.name == "NOT_AVAILABLE"


def layers_of(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in layers_of(child)]


def _full_copy(weight: nn.Parameter) -> nn.Parameter:
    with gathered([weight]):
        data = weight.detach().full_tensor() if isinstance(weight, DTensor) else weight.data.clone()  # type: ignore[attr-defined]
    return nn.Parameter(data, weight.requires_grad)


def _substitute(model: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in replacements:
                setattr(module, name, replacements[weight])
