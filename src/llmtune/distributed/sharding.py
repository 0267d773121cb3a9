"""Makes weights that ZeRO-3 or FSDP has sharded usable outside the engine. Whole ones are left as they are.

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
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from llmtune.core import compat
from llmtune.distributed import fsdp_weights
from llmtune.distributed.fsdp_weights import FsdpLayout, shard_of
from llmtune.distributed.mesh import mesh
from llmtune.errors import Stopped, UsageError

Module = TypeVar("Module", bound=nn.Module)


def is_sharded(weight: Tensor) -> bool:
    return _is_in_zero3(weight) or bool(shard_of(weight))


def is_absent(weight: Any) -> bool:
    if shard := shard_of(weight):
        return shard.is_absent
    return _is_in_zero3(weight) and weight.ds_status.name == "NOT_AVAILABLE"


def is_whole(model: nn.Module) -> bool:
    return not any(map(is_absent, model.parameters()))


def size_of(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())


def as_trained(weight: nn.Parameter) -> nn.Parameter:
    """Returns the parameter that the optimizer has for a weight, which under FSDP is a DTensor."""
    return shard.tensor if (shard := shard_of(weight)) else weight


def local_shard(weight: Any) -> Tensor:
    """Returns the part of a weight that this rank holds. Under ZeRO-3 with NVMe offload, that is nothing."""
    if _is_in_zero3(weight):
        return weight.ds_tensor
    return trained.to_local() if isinstance(trained := as_trained(weight), DTensor) else weight


@contextmanager
def while_loading(zero3: Mapping[str, Any] | None, fsdp: FsdpLayout | None = None) -> Iterator[None]:
    """Shards the weights that are loaded in here, and not, say, those that a reward function loads."""

    def shard_matrix(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        if fsdp and weight.ndim > 1 and not weight.is_meta:
            fsdp_weights.shard(weight, fsdp)

    switch = HfDeepSpeedConfig(dict(zero3)) if zero3 else None  # on for as long as it is referred to
    with ExitStack() as stack:
        if switch:
            stack.callback(unset_hf_deepspeed_config)
        if fsdp:
            stack.enter_context(compat.loading_one_weight_at_a_time())
            stack.enter_context(register_module_parameter_registration_hook(shard_matrix))
            stack.enter_context(fsdp_weights.gathering_on_use())
        yield


def while_adapting(model: nn.Module, adapter: PeftConfig) -> AbstractContextManager[None]:
    """DoRA starts from the weights. Under ZeRO-3, peft gathers them only while transformers' switch is on."""
    if any(map(shard_of, model.parameters())):
        return fsdp_weights.gathering_on_use()
    gathers = getattr(adapter, "use_dora", False) and any(map(is_sharded, model.parameters()))
    return while_loading({"zero_optimization": {"stage": 3}} if gathers else None)


def unshard_outside_layers(model: nn.Module) -> None:
    """Gathers the embeddings, lm_head and all else outside the layers, for the loader to work on."""
    inside = {weight for layer in layers_of(model) for weight in layer.parameters()}
    outside = [weight for weight in model.parameters() if weight not in inside]
    substitute(model, {weight: _full_copy(weight) for weight in filter(_is_in_zero3, outside)})
    for weight in outside:
        if shard := shard_of(weight):
            shard.remove(weight)


def shard_outside_layers(model: nn.Module) -> None:
    """Has ZeRO-3 shard the weights outside the layers again, for a model that no engine will take."""
    sharded: Any = next(filter(_is_in_zero3, model.parameters()), None)
    if sharded is not None:
        sharded.convert_to_zero_parameters(
            [weight for weight in model.parameters() if weight.dtype == sharded.dtype]
        )


def copy_tree(model: Module, keep: Iterable[object]) -> Module:
    """Returns a deep copy that shares the objects in `keep`, and any 4-bit scales, with the original."""
    copies: dict[int, Any] = {id(shared): shared for shared in keep}
    copies |= {id(state): state for state in quantization_states(model)}
    for weight in (weight for weight in model.parameters() if id(weight) not in copies):
        if shard := shard_of(weight):
            copies[id(weight)] = shard.clone(weight)
        elif _is_in_zero3(weight):
            copies[id(weight)] = _full_copy(weight)
            weight.convert_to_zero_parameters([copies[id(weight)]])  # type: ignore[attr-defined]
    return copy.deepcopy(model, copies)


def quantization_states(model: nn.Module) -> list[object]:
    """Returns what layers keep beside their parameters: scales, and in 8 bits the weights themselves."""
    found = (vars(module).get(name) for module in model.modules() for name in ("quant_state", "state"))
    return [state for state in found if type(state).__module__.startswith("bitsandbytes")]


@contextmanager
def gathered(weights: Iterable[Tensor], to_change: bool = False) -> Iterator[None]:
    """Gives the weights their values, in the type that passes compute in unless they are `to_change`."""
    absent = list(dict.fromkeys(filter(is_absent, weights)))
    with ExitStack() as stack:
        if of_zero3 := list(filter(_is_in_zero3, absent)):
            from deepspeed import zero

            stack.enter_context(zero.GatheredParameters(of_zero3, modifier_rank=0 if to_change else None))
        for weight in absent:
            if shard := shard_of(weight):
                stack.enter_context(shard.for_change(weight) if to_change else shard.for_pass(weight))
        yield


@contextmanager
def runnable(*models: nn.Module) -> Iterator[None]:
    """Gathers each layer while it runs. Ranks may make any calls, and any number of them.

    All ranks gather the lowest-numbered layer that one is waiting for. So a rank that starts a new pass
    catches up with the others, and one that has finished keeps serving them until they have too.
    """
    layers = [layer for model in models for layer in layers_of(model) if not is_whole(layer)]
    inside = {weight for layer in layers for weight in layer.parameters()}
    running = ExitStack()

    def wait_for_turn(number: int) -> None:
        running.close()
        while (requested := mesh.all_reduce_min(number)) != number:
            with gathered(layers[requested].parameters()):
                pass

    def serve_until_all_finish() -> None:
        if layers:
            wait_for_turn(len(layers))

    def fetch(number: int, *_: object) -> None:
        wait_for_turn(number)
        running.enter_context(gathered(layers[number].parameters()))

    def release(number: int, _: nn.Module, __: object, output: Any) -> None:
        running.close()
        states = output[0] if isinstance(output, tuple) else output
        if isinstance(states, Tensor) and states.requires_grad:  # for the backward pass
            states.register_hook(partial(fetch, number))

    outside = (weight for model in models for weight in model.parameters() if weight not in inside)
    with gathered(outside), fsdp_weights.keeping_4_bit_weights(), ExitStack() as hooks:
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(fetch, number)))
            hooks.enter_context(layer.register_forward_hook(partial(release, number), always_call=True))
        try:
            yield
        except (UsageError, Stopped):  # it goes to the other ranks, once they have been served
            serve_until_all_finish()
            raise
        serve_until_all_finish()


def gathering_in_backward() -> torch.autograd.graph.saved_tensors_hooks:
    """Keeps autograd from holding ZeRO-3's weights until the backward pass through `runnable` layers."""

    def pack(tensor: Tensor) -> Any:
        weight = compat.base_of_view(tensor)
        if not _is_in_zero3(weight):
            return tensor.detach()
        return weight, tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight, shape, stride, offset = packed
        with gathered([weight]):
            return weight.data.as_strided(shape, stride, weight.storage_offset() + offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@contextmanager
def whole_on_host(model: nn.Module, weights: Iterable[nn.Parameter], writes: bool) -> Iterator[None]:
    """Gathers `weights` on the host of the ranks that write. In the block, these may `fetch` any others."""
    copies = {}
    for weight in filter(is_sharded, weights):
        full = _full_copy(weight)
        if writes:
            copies[weight] = nn.Parameter(full.cpu(), weight.requires_grad)
    by_number = {_number(weight): weight for weight in model.parameters() if is_sharded(weight)}
    substitute(model, copies)
    try:
        yield
    finally:
        substitute(model, {full: weight for weight, full in copies.items()})
        while by_number and (number := mesh.all_reduce_min(max(by_number) + 1)) in by_number:
            _full_copy(by_number[number])


def fetch(tensor: Tensor) -> Tensor:
    """Returns a tensor's values inside `whole_on_host`. All ranks that write must fetch in one order."""
    if not is_sharded(tensor):
        return tensor.detach()
    mesh.all_reduce_min(_number(tensor))
    return _full_copy(tensor).detach()


def as_meta(tensor: Tensor) -> Tensor:
    return torch.empty(getattr(tensor, "ds_shape", tensor.shape), dtype=tensor.dtype, device="meta")


def layers_of(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in layers_of(child)]


def substitute(model: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in replacements:
                setattr(module, name, replacements[weight])


def _is_in_zero3(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id")


def _number(weight: Any) -> int:
    """Returns a number that names a sharded weight on every rank."""
    return shard.number if (shard := shard_of(weight)) else weight.ds_id


def _full_copy(weight: Tensor) -> nn.Parameter:
    if shard := shard_of(weight):
        return nn.Parameter(shard.full(weight), weight.requires_grad)
    with gathered([weight]):
        return nn.Parameter(weight.data.clone(), weight.requires_grad)
