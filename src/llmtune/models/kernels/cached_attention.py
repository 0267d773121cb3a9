"""Computes attention while generating: it fills the KV cache, and reads it in place with one call a layer.

The cache has rows of slots. Several sequences share one row, and a mask shows each its own keys.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from llmtune.models.kernels.attention import Variant, plain_attention
from llmtune.models.kernels.packed_attention import Packing

HIDDEN = 2**30  # as a key's position, this lies in every query's future


class Store:
    """Holds the keys and values [rows, slots, key heads, dim] of each attention call in a pass."""

    def __init__(self, rows: int, slots: int) -> None:
        self.shape, self.layers = (rows, slots), list[list[Tensor]]()
        self._cleared = 0

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if index == len(self.layers):
            self.layers.append([states.new_empty(*self.shape, *states.shape[1:]) for states in (key, value)])
            for buffer in self.layers[index]:
                buffer[:, : self._cleared] = 0
        return self.layers[index]

    def clear_up_to(self, width: int) -> None:
        """A hidden key must still be finite. Slots are cleared late, because a host lends memory on use."""
        if width > self._cleared:
            for buffer in self.buffers():
                buffer[:, self._cleared : width] = 0
            self._cleared = width

    def move(self, source: int, target: int) -> None:
        for buffer in self.buffers():
            buffer[target, : self._cleared] = buffer[source, : self._cleared]

    def buffers(self) -> list[Tensor]:
        return [buffer for layer in self.layers for buffer in layer]


# These two are no dataclasses, because FSDP would give each layer a copy, with its own count of the calls.
class Prefill:
    """Attends as in any packed micro-batch, and copies some tokens' keys and values into the store."""

    def __init__(self, packing: Packing, store: Store, indices: Tensor) -> None:
        """`indices` [3, copies] has each copy's token, row and slot."""
        self.packing, self.store, self.indices, self.calls = packing, store, indices, 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        tokens, rows, slots = self.indices.to(key.device)
        for buffer, states in zip(self.store.layer(self.calls, key, value), (key, value), strict=True):
            buffer[rows, slots] = states[tokens]
        self.calls += 1
        return self.packing.attend(query, key, value, variant)


class Step:
    """Attends from one new token of each sequence."""

    def __init__(
        self,
        store: Store,
        indices: tuple[Tensor, Tensor, Tensor],  # each new token's row, sequence and slot
        tokens: Tensor,  # [rows * sequences], the index of each sequence's new token
        distances: Tensor,  # [rows, sequences, slots], how far each key lies before the sequence's query
        uses_sdpa: bool,
    ) -> None:
        self.store, self.indices, self.tokens, self.distances = store, indices, tokens, distances
        self.uses_sdpa, self.calls = uses_sdpa, 0
        self._masks: dict[tuple[object, ...], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        rows, sequences, slots = (index.to(key.device) for index in self.indices)
        (height, count, width), key_heads = self.distances.shape, key.shape[1]
        buffers, self.calls = self.store.layers[self.calls], self.calls + 1
        for buffer, states in zip(buffers, (key, value), strict=True):
            buffer[rows, slots] = states
        key, value = (buffer[:height, :width].transpose(1, 2) for buffer in buffers)

        # A row's sequences, and the heads that share a key head, all stand in for queries of that key head.
        grouped = (
            query.unflatten(1, (key_heads, -1)).transpose(0, 1).index_select(1, self.tokens.to(key.device))
        )
        query = grouped.view(key_heads, height, -1, query.shape[2]).transpose(0, 1)
        mask = self._mask(query, variant.window)
        if self.uses_sdpa and variant.features <= {"window"}:
            output = scaled_dot_product_attention(query, key, value, mask, scale=variant.scale)
        else:
            sinks = None if variant.sinks is None else variant.sinks.view(key_heads, -1).repeat(1, count)
            output = plain_attention(query, key, value, mask, variant, sinks)
        return output.unflatten(2, (count, -1))[rows, :, sequences].flatten(1, 2)

    def _mask(self, query: Tensor, window: int | None) -> Tensor:
        """Returns an additive mask [rows, 1, queries, slots], which all layers of a kind share."""
        kind = (window, query.shape[2], query.dtype, query.device)
        if kind not in self._masks:
            distances = self.distances.to(query.device)
            is_hidden = (distances < 0) | (distances >= (window or HIDDEN))
            mask = torch.zeros_like(distances, dtype=query.dtype).masked_fill_(is_hidden, -math.inf)
            self._masks[kind] = mask.repeat_interleave(query.shape[2] // mask.shape[1], dim=1)[:, None]
        return self._masks[kind]
