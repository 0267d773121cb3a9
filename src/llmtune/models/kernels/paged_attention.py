"""Defines the kernels that attend from one query of each sequence to its pages, without copying those."""

import functools
import logging
import math

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding_bag, pad

from llmtune.core import compat
from llmtune.models.kernels.attention import TORCH_FLASH, LayerKind, Variant, attention_weights
from llmtune.models.kernels.comparison import TOLERANCE, problem_of
from llmtune.models.kernels.lora import joined

logger = logging.getLogger(__name__)

FLASH_PAGE, PORTABLE_PAGE = 256, 32  # tokens; the flash kernel takes no smaller page
_MOST_SEGMENTS = 2**16 - 1  # in one launch, which has them along a grid's second axis


class LayerPages:
    """Holds a layer's keys and values [pages, slots, key heads, dim], as its kernel wants them in memory."""

    def __init__(
        self, kernel: type["PagedKernel"], kind: LayerKind, pages: int, page_size: int, like: Tensor
    ) -> None:
        self.kernel, self.kind, self.page_size = kernel, kind, page_size
        value_dim = kind.dim if kernel.pads_values else kind.value_dim
        self.keys, self.values = (
            torch.empty_permuted(
                (pages, page_size, kind.key_heads, dim), order, dtype=like.dtype, device=like.device
            )
            for dim, order in ((kind.dim, kernel.key_order), (value_dim, kernel.value_order))
        )
        # These are the same tensors as tables, with the last axis in memory along their rows.
        self.key_rows = self.keys.permute(kernel.key_order).flatten(0, 2)
        self.value_rows = self.values.permute(kernel.value_order).flatten(0, 2)

    def write(self, pages: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[pages, slots] = key
        self.values[pages, slots, :, : value.shape[2]] = value


class PagedKernel:
    """Is built once a step for all layers of a kind.

    Sequence i sees the slots from `starts[i, j]` up to `ends[i, j]` of page `table[i, j]`.
    """

    name: str
    key_order = value_order = (0, 1, 2, 3)  # of the axes in memory
    pads_values = True  # to the size of the keys

    def __init__(self, layer: LayerPages, table: Tensor, lengths: Tensor, window: int | None) -> None:
        size, width = layer.page_size, table.shape[1]
        firsts = (lengths[:, None] - (window or width * size)).clamp(min=0)
        count = min(width, math.ceil(window / size) + 1) if window else width
        columns = firsts // size + torch.arange(count, device=table.device)
        self.table = table.gather(1, columns.clamp(max=width - 1))
        self.starts = (firsts - columns * size).clamp(0, size)
        self.ends = (lengths[:, None] - columns * size).clamp(0, size)
        self._prepare(layer)

    def _prepare(self, layer: LayerPages) -> None:
        raise NotImplementedError

    def attend(self, query: Tensor, layer: LayerPages, variant: Variant) -> Tensor:
        """Takes and returns states [sequences, heads, dim]."""
        raise NotImplementedError

    def _bounds(self, count: int, step: int) -> Tensor:
        return torch.arange(0, count * step, step, dtype=torch.int32, device=self.table.device)


class BlockTable(PagedKernel):
    """Gives the table to the flash kernel, which takes one from torch 2.13 on."""

    name = "the flash kernel's block table"

    def _prepare(self, layer: LayerPages) -> None:
        count, longest = len(self.table), self.table.shape[1] * layer.page_size
        self._segments = self._bounds(count + 1, 1), self._bounds(count + 1, longest), 1, longest
        self._table, self._lengths = self.table.int(), self.ends.sum(1).int()

    def attend(self, query: Tensor, layer: LayerPages, variant: Variant) -> Tensor:
        output = varlen_attn(
            query.contiguous(),
            layer.keys,
            layer.values,
            *self._segments,
            scale=variant.scale,
            window_size=(variant.window - 1, 0) if variant.window else (-1, -1),
            enable_gqa=True,
            seqused_k=self._lengths,
            block_table=self._table,
        )
        assert isinstance(output, Tensor)
        return output[..., : layer.kind.value_dim]


class FlashByPage(PagedKernel):
    """Makes each page a segment of the flash kernel, and weighs their outputs, as flash-decoding does."""

    name = "the flash kernel by page"

    def _prepare(self, layer: LayerPages) -> None:
        self._group, counts = layer.kind.heads // layer.kind.key_heads, self.ends - self.starts
        ranges = torch.stack([self.table * layer.page_size + self.starts, counts]).flatten(1).int()
        self._launches = [
            (self._bounds(len(sizes) + 1, self._group), pad(starts, (0, 1)), sizes)
            for starts, sizes in ranges.split(_MOST_SEGMENTS, dim=1)
        ]
        self._is_empty = (counts == 0)[:, None, None]

    def attend(self, query: Tensor, layer: LayerPages, variant: Variant) -> Tensor:
        (count, width), key_heads = self.table.shape, layer.kind.key_heads
        # The heads that share a key head stand in for its queries: [sequences, pages, group, key heads, dim].
        grouped = query.unflatten(1, (key_heads, -1)).transpose(1, 2)[:, None].repeat(1, width, 1, 1, 1)
        states, longest = (
            (layer.keys.flatten(0, 1), layer.values.flatten(0, 1)),
            (self._group, layer.page_size),
        )
        queries = grouped.flatten(0, 2).split(_MOST_SEGMENTS * self._group)
        parts = [
            compat.flash_attention_over_ranges(part, *states, *segments, longest, variant.scale)
            for part, segments in zip(queries, self._launches, strict=True)
        ]
        outputs, log_sums = joined([part[0] for part in parts]), joined([part[1] for part in parts], 1)
        log_sums = log_sums.view(key_heads, count, width, -1).permute(1, 0, 3, 2).reshape(count, -1, 1, width)
        shares = attention_weights(log_sums.masked_fill(self._is_empty, -math.inf), 0.0, variant)
        outputs = outputs.view(grouped.shape).permute(0, 3, 2, 1, 4)[..., : layer.kind.value_dim]
        return (outputs * shares.view(count, key_heads, -1, width, 1)).sum(3).flatten(1, 2).to(query.dtype)


class Portable(PagedKernel):
    """Computes both products as weighted sums of rows, which `embedding_bag` finds by index on any device.

    A bag is one head's view of one page. Its keys lie with a row for each dimension, which the query weighs,
    and its values with a row for each slot.
    """

    key_order, value_order, pads_values = (0, 2, 3, 1), (0, 2, 1, 3), False

    def _prepare(self, layer: LayerPages) -> None:
        kind, (count, width), device = layer.kind, self.table.shape, self.table.device
        slots = torch.arange(layer.page_size, device=device)
        is_hidden = (slots < self.starts[..., None]) | (slots >= self.ends[..., None])
        self._mask = torch.where(is_hidden, -math.inf, 0.0).view(count, 1, 1, -1)
        bags = torch.arange(count * kind.heads * width, device=device)
        self._bags = earlier = bags
        if device.type == "cpu":  # it leaves the bags of padding empty, where a GPU needs fixed shapes
            is_used = (self.ends > 0).repeat_interleave(kind.heads, dim=0).flatten()
            self._bags, earlier = bags[is_used], is_used.cumsum(0) - is_used.long()
        self._queries = self._bags // width
        key_heads = torch.arange(kind.heads, device=device) // (kind.heads // kind.key_heads)
        blocks = (self.table[:, None] * kind.key_heads + key_heads[:, None]).flatten()[self._bags].int()
        self._rows = {  # by the size of a bag: its rows, and where each bag starts among them
            rows: ((blocks[:, None] * rows + self._bounds(rows, 1)).flatten(), earlier.int() * rows)
            for rows in {kind.dim, layer.page_size}
        }

    def attend(self, query: Tensor, layer: LayerPages, variant: Variant) -> Tensor:
        count, heads, dim = query.shape
        queries = (query * variant.scale).reshape(-1, dim).index_select(0, self._queries)
        logits = self._sums(layer.key_rows, queries).view(count, heads, 1, -1)
        weights = attention_weights(logits, self._mask, variant).to(query.dtype)
        weights = weights.reshape(-1, layer.page_size).index_select(0, self._bags)
        outputs = self._sums(layer.value_rows, weights)
        return outputs.view(count, heads, -1, outputs.shape[1]).sum(2).to(query.dtype)

    def _sums(self, table: Tensor, weights: Tensor) -> Tensor:
        rows, offsets = self._rows[weights.shape[1]]
        return embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights.flatten())


@functools.cache
def proven_flash_kernel(
    kind: LayerKind, device: torch.device, dtype: torch.dtype
) -> type[PagedKernel] | None:
    """Returns the first flash kernel that takes such a layer and agrees with the portable one on it."""
    without_sinks = kind._replace(features=kind.features - {"sinks"})
    if not TORCH_FLASH.takes(without_sinks) or kind.dim % 8 or kind.value_dim > kind.dim:
        return None
    has_table = kind == without_sinks and compat.takes(varlen_attn, "block_table")
    for kernel in (BlockTable, FlashByPage) if has_table else (FlashByPage,):
        if not (problem := problem_of(functools.partial(_check, kernel, kind, device, dtype))):
            return kernel
        logger.warning("Not using %s to generate in layers with %s: %s.", kernel.name, kind, problem)
    return None


def _check(kernel: type[PagedKernel], kind: LayerKind, device: torch.device, dtype: torch.dtype) -> None:
    """A model's own probe is too short for this: here pages are shared, out of order and partly filled."""
    table = torch.tensor([[3, 1, 4, 5], [3, 2, 0, 0], [6, 0, 0, 0]], device=device)
    lengths = torch.tensor([3 * FLASH_PAGE + 9, 2 * FLASH_PAGE, 1], device=device)
    slots, noise = torch.arange(7 * FLASH_PAGE, device=device), torch.Generator().manual_seed(0)
    shapes = [(len(table), kind.heads, kind.dim)]
    shapes += [(len(slots), kind.key_heads, dim) for dim in (kind.dim, kind.value_dim)]
    query, key, value = (torch.randn(shape, generator=noise).to(device, dtype) for shape in shapes)
    variant = Variant(
        scale=kind.dim**-0.5,
        window=FLASH_PAGE + 20 if "window" in kind.features else None,
        sinks=torch.linspace(4, 7, kind.heads, device=device) if "sinks" in kind.features else None,
    )
    outputs = []
    for version in (kernel, Portable):
        layer = LayerPages(version, kind, 7, FLASH_PAGE, key)
        layer.write(slots // FLASH_PAGE, slots % FLASH_PAGE, key, value)
        outputs.append(version(layer, table, lengths, variant.window).attend(query, layer, variant).float())
    found, expected = outputs
    if not ((found - expected).norm(dim=(1, 2)) <= TOLERANCE[dtype] * expected.norm(dim=(1, 2))).all():
        raise ArithmeticError("its results differ from the portable kernel's")
