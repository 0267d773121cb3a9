"""Computes the MLPs a tile of tokens at a time, so that their wide activations never exist for all tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def _tileable_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields a layer's MLPs and fused experts. A router stays whole, because its loss spans all tokens."""
    for name, child in module.named_children():
        parts = list(child.modules())
        if name == "experts":
            if any(hasattr(part, "is_transposed") for part in parts):  # transformers' interface of experts
                yield child
        elif type(child).__name__.endswith("MLP") and not any(map(_mixes_tokens, parts)):
            yield child
        else:
            yield from _tileable_blocks(child)


@contextmanager
def tiling(layers: nn.Module, tile_tokens: int) -> Iterator[None]:
    """Wraps whichever forward method each block has now, which may be a fused one."""
    blocks = list(_tileable_blocks(layers))
    earlier = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = partial(_in_tiles, block.forward, tile_tokens)
    try:
        yield
    finally:
        for block, forward in zip(blocks, earlier, strict=True):
            del block.forward
            if forward:
                block.forward = forward


def _in_tiles(forward: Callable[..., Tensor], tile_tokens: int, *args: Any, **kwargs: Any) -> Tensor:
    """The first argument is [..., tokens, size]. Any other tensor has its tokens in the same dimension."""
    dim = args[0].ndim - 2
    count = -(-args[0].shape[dim] // tile_tokens)
    if count <= 1:
        return forward(*args, **kwargs)

    def split(value: Any) -> Sequence[Any]:
        return value.chunk(count, dim) if isinstance(value, Tensor) else [value] * count

    outputs = []
    for tile in zip(*map(split, (*args, *kwargs.values())), strict=False):  # `chunk` may give fewer
        keywords = dict(zip(kwargs, tile[len(args) :], strict=True))
        outputs.append(checkpoint(forward, *tile[: len(args)], use_reentrant=False, **keywords))
    return torch.cat(outputs, dim)


def _mixes_tokens(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) or hasattr(module, "experts")
