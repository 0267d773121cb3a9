"""Keeps a rank's share of a weight as FSDP2 lays it out, from the moment that the weight is loaded.

The parameter stays the same object, with its class, shape, type and device, but holds a single NaN. So peft
can adapt it, several models can share it, and it can be in 4 bits, none of which holds for a DTensor.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from llmtune.distributed.mesh import mesh

_VALUE_PROPERTIES = ("data", "T", "mT")
# `state_dict` detaches every weight, and would otherwise hold them all.
_NEED_NO_VALUES = ("detach", "dim", "element_size", "is_floating_point", "numel", "requires_grad_", "size")
_NUMBERS_AT_ONCE = 2**24
SHARDS_4_BITS = torch.__version__ >= "2.13"  # before that, FSDP takes only floats
_numbers = itertools.count()


@dataclass(frozen=True)
class FsdpLayout:
    device: torch.device
    dtype: torch.dtype  # of gathered weights
    replicas: int = 1  # groups of ranks, each of which holds every weight once
    reshard_after_forward: bool = True
    cpu_offload: bool = False

    @property
    def device_mesh(self) -> DeviceMesh:
        shape = (self.replicas, mesh.size // self.replicas) if self.replicas > 1 else (mesh.size,)
        return _device_mesh(self.device.type, shape, distributed.group.WORLD)


@functools.cache
def _device_mesh(device_type: str, shape: tuple[int, ...], _: object) -> DeviceMesh:
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


class WeightShard:
    """Building one takes the weight's values away. `tensor` is the DTensor that FSDP gathers and trains."""

    tensor: Any

    def __init__(self, weight: Any, layout: FsdpLayout) -> None:
        self.layout, self.number, self.is_absent = layout, next(_numbers), False
        self._buffer: Tensor | None = None
        self._split(weight)
        weight.fsdp_shard = self

    def full(self, weight: Tensor) -> Tensor:
        """Returns the weight's values. Every rank must call this."""
        return self._gather(weight, self._new_buffer(self.tensor.dtype)).to(weight.device)

    @contextmanager
    def for_pass(self, weight: Tensor) -> Iterator[None]:
        """Fills the same storage each time, so that a view which autograd has saved holds no memory."""
        if self._buffer is None:
            self._buffer = self._new_buffer(torch.uint8 if is_4_bit(weight) else self.layout.dtype)
        placeholder, storage = weight.data, self._buffer.untyped_storage()
        storage.resize_(self._buffer.nbytes)
        self.is_absent, weight.data = False, self._gather(weight, self._buffer)
        try:
            yield
        finally:
            weight.data, self.is_absent = placeholder, True
            storage.resize_(0)

    @contextmanager
    def for_change(self, weight: Tensor) -> Iterator[None]:
        """All ranks must make the same change, and before training starts."""
        self.is_absent = False
        weight.data = self.full(weight)
        try:
            yield
        finally:
            self._split(weight)

    def remove(self, weight: Any) -> None:
        del weight.fsdp_shard
        weight.data = self.full(weight)

    def cast(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.tensor = nn.Parameter(self.tensor.detach().to(dtype), requires_grad=False)
        weight.data = _placeholder(weight, dtype)

    def clone(self, weight: Tensor) -> nn.Parameter:
        twin: Any = nn.Parameter(weight.data, weight.requires_grad)
        twin.fsdp_shard = shard = copy.copy(self)
        shard.number = next(_numbers)
        shard.tensor, shard._buffer = nn.Parameter(self.tensor.detach().clone(), requires_grad=False), None  # noqa: SLF001
        return twin

    def _new_buffer(self, dtype: torch.dtype) -> Tensor:
        """Returns [ranks, numbers], with room for each rank's shard."""
        ranks, (rows, *others) = self.layout.device_mesh.shape[-1], self.tensor.shape
        shape = ranks, math.ceil(rows / ranks) * math.prod(others)
        return torch.empty(shape, dtype=dtype, device=self.layout.device)

    @torch.no_grad()
    def _gather(self, weight: Tensor, buffer: Tensor) -> Tensor:
        """Gathers in pieces, because a collective holds a second copy of all that it gathers."""
        group, local = self.layout.device_mesh.get_group("shard"), self.tensor.to_local().flatten()
        buffer[group.rank(), : len(local)] = local
        for piece in buffer.split(_NUMBERS_AT_ONCE // len(buffer), 1):
            distributed.all_gather(list(piece), piece[group.rank()], group)
        values = buffer.flatten()[: self.tensor.numel()]
        return as_packed(values, weight) if is_4_bit(weight) else values.view(weight.shape)

    def _split(self, weight: Tensor) -> None:
        device_mesh, full = self.layout.device_mesh, weight.data
        if is_4_bit(weight):  # as floats, CUDA's copies would change the bits that look like a NaN
            full = full.flatten().view(torch.uint8)
        rows = math.ceil(len(full) / device_mesh.shape[-1])
        first = rows * device_mesh.get_local_rank("shard")
        local = full[first : first + rows].clone(memory_format=torch.contiguous_format)
        placements = [dtensor.Replicate()] * (device_mesh.ndim - 1) + [dtensor.Shard(0)]
        stride = torch.empty(full.shape, device="meta").stride()
        tensor = dtensor.DTensor.from_local(local, device_mesh, placements, shape=full.shape, stride=stride)
        self.tensor = nn.Parameter(tensor.cpu() if self.layout.cpu_offload else tensor, False)
        weight.data, self.is_absent, self._buffer = _placeholder(weight, weight.dtype), True, None


def shard_of(weight: object) -> WeightShard | None:
    return getattr(weight, "fsdp_shard", None)


def shard(weight: Tensor, layout: FsdpLayout) -> None:
    """Shards a weight, unless it is sharded already, or is quantized to anything but bitsandbytes' 4 bits."""
    if is_4_bit(weight):
        is_supported = SHARDS_4_BITS
    else:
        is_plain = type(weight.data) in (Tensor, type(weight)) and weight.is_floating_point()
        is_supported = is_plain and weight.element_size() > 1 and weight.ndim > 0
    if is_supported and not shard_of(weight):
        WeightShard(weight, layout)


def is_4_bit(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def as_packed(raw: Tensor, weight: Tensor) -> Tensor:
    return raw.view(weight.dtype).view(weight.shape)


@contextmanager
def gathering_on_use() -> Iterator[None]:
    """Lets libraries read and change sharded weights as if they were whole. All ranks must do the same."""
    with ExitStack() as in_use, keeping_4_bit_weights(), _GatherOnUse(in_use):
        yield


def keeping_4_bit_weights() -> RemovableHandle:
    """On a CPU, peft's DoRA would replace a 4-bit weight by a copy that knows nothing of its shard."""

    def keep(module: nn.Module, name: str, _: nn.Parameter) -> Any:
        weight: Any = getattr(module, name, None)
        return weight if shard_of(weight) and is_4_bit(weight) else None

    return register_module_parameter_registration_hook(keep)


class _GatherOnUse(TorchFunctionMode):
    """A weight stays gathered until another is needed, so that writing to a view of it takes effect."""

    def __init__(self, in_use: ExitStack) -> None:
        super().__init__()
        self._in_use = in_use

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        shards = {weight: found for weight in (*args, *kwargs.values()) if (found := shard_of(weight))}
        if any(found.is_absent for found in shards.values()) and _needs_values(function):
            self._in_use.close()
            for weight, found in shards.items():
                self._in_use.enter_context(found.for_change(weight))
        return function(*args, **kwargs)


def _needs_values(function: Callable[..., Any]) -> bool:
    if function.__name__ in ("__get__", "__set__"):
        return function.__self__.__name__ in _VALUE_PROPERTIES  # type: ignore[attr-defined]
    return function.__name__ not in _NEED_NO_VALUES


def _placeholder(weight: Tensor, dtype: torch.dtype) -> Tensor:
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=weight.device).expand(weight.shape)
