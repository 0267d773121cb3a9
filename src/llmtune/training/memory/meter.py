"""Counts the memory and the work of the operators that run on fake tensors."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from llmtune.core.compat import TorchDispatchMode, tree_leaves

aten: Any = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}  # noqa: SLF001
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1}  # to the left operand
_UNPACKING_LAUNCHES = 3  # for the scales, their offset and the weight


@dataclass
class Usage:
    """Describes a stretch of a trace. `first + second` describes the two in turn."""

    peak: int = 0  # bytes, above those that were live at its start
    growth: int = 0  # bytes, by its end
    flops: int = 0
    moved: int = 0  # bytes that the operators other than products read and wrote
    launches: int = 0
    waits: int = 0  # of the host, for a value on the device
    traffic: int = 0  # bytes sent to other processes
    offloaded: int = 0  # bytes pinned on the host
    cached: int = 0  # bytes of one token's keys and values, which generation would keep

    def __add__(self, later: "Usage") -> "Usage":
        sums = {field.name: getattr(self, field.name) + getattr(later, field.name) for field in fields(self)}
        return Usage(**sums | {"peak": max(self.peak, self.growth + later.peak)})


class Meter(TorchDispatchMode):
    """Enter it inside a `FakeTensorMode`. Tensors that exist by then, such as weights, are not counted."""

    def __init__(self) -> None:
        super().__init__()
        self._stretches: list[tuple[Hashable, Usage | None]] = []
        self.packed: set[int] = set()  # storages that stand for quantized weights
        self.begin(None)

    def begin(self, label: Hashable, is_repeat: bool = False) -> None:
        """A repeat does no work of its own, and counts as the stretch that has its label."""
        if is_repeat:
            self._stretches.append((label, None))
        else:
            self.usage = Usage()
            self._stretches.append((label, self.usage))

    def total(self) -> Usage:
        measured = {label: usage for label, usage in self._stretches if usage}
        return sum((usage or measured[label] for label, usage in self._stretches), Usage())

    def use_workspace(self, size: int) -> None:
        self.usage.peak = max(self.usage.peak, self.usage.growth + size)

    def count_launch(self, tensors: Iterable[Tensor]) -> None:
        self.usage.launches += 1
        self.usage.moved += sum(tensor.nbytes for tensor in tensors)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = operator.overloadpacket, dict(kwargs or {})
        if operator.is_view or operator.namespace == "prim":
            return operator(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            pinned = operator(*args, **kwargs)
            self.usage.offloaded += pinned_size(pinned.nbytes)
            return pinned
        if guess := _GUESSES.get(kind.__name__):
            self.usage.waits += 1
            result = guess(*args)
        elif kind.__name__ == "_grouped_mm":  # its fake version takes only bf16
            result = _grouped_product(*args[:3])
        else:
            result = operator(*args, **kwargs)

        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        known = set(map(storage_id, inputs))
        for tensor in outputs:
            if storage_id(tensor) not in known:
                known.add(storage_id(tensor))
                self._allocate(tensor.untyped_storage())
        if flops := _flops(kind, args, kwargs, result):
            self.usage.flops += flops
            self.usage.launches += 1
            self._unpack([tensor for tensor in inputs if storage_id(tensor) in self.packed])
        elif kind not in _ALLOCATIONS:
            self.count_launch([*inputs, *outputs])
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        self._grow(storage.nbytes())
        weakref.finalize(storage, self._grow, -storage.nbytes())

    def _grow(self, size: int) -> None:
        self.usage.growth += size
        self.use_workspace(0)

    def _unpack(self, weights: list[Tensor]) -> None:
        """bitsandbytes restores a whole weight for the length of each product."""
        for weight in weights:
            self.use_workspace(weight.nbytes)
            self.usage.moved += weight.nbytes
            self.usage.launches += _UNPACKING_LAUNCHES


def pinned_size(size: int) -> int:
    """torch's host allocator rounds up to a power of two."""
    return 1 << (size - 1).bit_length()


def storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _flops(kind: Any, args: Any, kwargs: Any, result: Any) -> int:
    if kind in _PRODUCTS:
        return 2 * result.numel() * args[_PRODUCTS[kind]].shape[-1]
    if kind.__name__ == "_grouped_mm":
        return 2 * args[0].numel() * args[1].shape[-1]
    formula: Any = flop_registry.get(kind)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    groups = (len(offsets),) if left.ndim == right.ndim == 2 else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


# These operators read values, which fake tensors lack. A mask is taken to be true everywhere.
_GUESSES: dict[str, Any] = {
    "_local_scalar_dense": lambda tensor: 0.0 if tensor.is_floating_point() else 0,
    "equal": lambda *_: True,
    "nonzero": lambda mask: mask.new_empty(mask.numel(), mask.ndim, dtype=torch.long),
}
