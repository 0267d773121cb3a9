"""Computes attention while generating: it fills the KV cache's pages, and has a kernel read them in place."""

from collections.abc import Sequence

from torch import Tensor

from llmtune.models.kernels.attention import TORCH_FLASH, Kernel, LayerKind, Variant
from llmtune.models.kernels.packed_attention import Packing
from llmtune.models.kernels.paged_attention import (
    FLASH_PAGE,
    PORTABLE_PAGE,
    LayerPages,
    PagedKernel,
    Portable,
    proven_flash_kernel,
)


def page_size_for(kernels: Sequence[Kernel]) -> int:
    return FLASH_PAGE if _allow_flash(kernels) else PORTABLE_PAGE


def _allow_flash(kernels: Sequence[Kernel]) -> bool:
    return any(kernel.name == TORCH_FLASH.name for kernel in kernels)


class Store:
    """Holds the pages of each attention call in a pass."""

    def __init__(self, pages: int, page_size: int, kernels: Sequence[Kernel]) -> None:
        self.pages, self.page_size, self.layers = pages, page_size, list[LayerPages]()
        self._allows_flash, self._cleared = _allow_flash(kernels), 0

    def add_layer(self, kind: LayerKind, like: Tensor) -> None:
        flash = proven_flash_kernel(kind, like.device, like.dtype) if self._allows_flash else None
        self.layers.append(layer := LayerPages(flash or Portable, kind, self.pages, self.page_size, like))
        layer.keys[: self._cleared] = layer.values[: self._cleared] = 0

    def clear_up_to(self, page: int) -> None:
        """A hidden key must still be finite. Pages are cleared late, because a host lends memory on use."""
        if page >= self._cleared:
            end = page + page // 4 + 1
            for buffer in self.buffers():
                buffer[self._cleared : end] = 0
            self._cleared = end

    def buffers(self) -> list[Tensor]:
        return [buffer for layer in self.layers for buffer in (layer.keys, layer.values)]


# These two are no dataclasses, because FSDP would give each layer a copy, with its own count of the calls.
class Prefill:
    """Attends as in any packed micro-batch, and copies some tokens' keys and values into the store."""

    def __init__(self, packing: Packing, store: Store, indices: Tensor) -> None:
        """`indices` [3, copies] has each copy's token, page and slot."""
        self.packing, self.store, self.indices, self.calls = packing, store, indices, 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        if self.calls == len(self.store.layers):
            self.store.add_layer(LayerKind.of(query, key, value, variant), key)
        tokens, pages, slots = self.indices.to(key.device)
        self.store.layers[self.calls].write(pages, slots, key[tokens], value[tokens])
        self.calls += 1
        return self.packing.attend(query, key, value, variant)


class Step:
    """Attends from one new token of each sequence."""

    def __init__(self, store: Store, table: Tensor, positions: Tensor) -> None:
        """`table` [sequences, pages] has each sequence's pages, and `positions` its new token's index."""
        self.store, self.table, self.lengths, self.calls = store, table, positions + 1, 0
        self._pages = table.gather(1, positions[:, None] // store.page_size)[:, 0]
        self._slots = positions % store.page_size
        self._kernels: dict[tuple[object, ...], PagedKernel] = {}  # all layers of a kind share the indices

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        layer, device = self.store.layers[self.calls], key.device
        self.calls += 1
        layer.write(self._pages.to(device), self._slots.to(device), key, value)
        if (kind := (layer.kind, variant.window, device)) not in self._kernels:
            self._kernels[kind] = layer.kernel(
                layer, self.table.to(device), self.lengths.to(device), variant.window
            )
        return self._kernels[kind].attend(query, layer, variant)
