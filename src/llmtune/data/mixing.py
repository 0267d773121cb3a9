"""Holds examples out of the training sets, and joins what is left."""

import itertools
import logging
import math
import random
from collections.abc import Sequence

import datasets
import numpy

from llmtune.config.options import Config
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)


def hold_out(
    sets: Sequence[datasets.Dataset], size: float, seed: int
) -> tuple[list[datasets.Dataset], datasets.Dataset]:
    """Before any example is repeated, or it could be on both sides."""
    total = sum(map(len, sets))
    count = int(size) if size >= 1 else max(math.ceil(round(size * total, 6)), 1)
    if count >= total:
        raise UsageError(f"--val_size {size:g} would leave none of the {total} examples to train on.")
    is_held = numpy.zeros(total, bool)
    is_held[random.Random(seed).sample(range(total), count)] = True
    masks = numpy.split(is_held, list(itertools.accumulate(map(len, sets)))[:-1])
    kept = [
        each.select(numpy.flatnonzero(~mask), keep_in_memory=True)
        for each, mask in zip(sets, masks, strict=True)
    ]
    whole = datasets.concatenate_datasets(list(sets))
    return kept, whole.select(numpy.flatnonzero(is_held), keep_in_memory=True)


def mix(
    sets: Sequence[datasets.Dataset], names: Sequence[str], config: Config, seed: int
) -> datasets.Dataset:
    """Interleaved, each set has exactly its share, and is spread evenly over an epoch."""
    joined = datasets.concatenate_datasets([each for each in sets if len(each)])
    if not config.interleaves:
        return joined
    if not all(map(len, sets)):
        raise UsageError("--val_size leaves one of the sets no example to interleave. Lower it.")
    weights = config.interleave_probs or [1.0] * len(sets)
    pick = min if config.mix_strategy == "interleave_under" else max
    scale = pick(len(each) / weight for each, weight in zip(sets, weights, strict=True))
    generator, first, indices, times = numpy.random.default_rng(seed), 0, [], []
    for each, name, weight in zip(sets, names, weights, strict=True):
        count = max(round(scale * weight), 1)
        level = logging.WARNING if count < len(each) else logging.INFO
        logger.log(
            level, "Interleaving takes %d examples an epoch from the %d of %s.", count, len(each), name
        )
        indices.append(first + numpy.resize(generator.permutation(len(each)), count))
        times.append((numpy.arange(count) + 0.5) / count)
        first += len(each)
    return joined.select(
        numpy.concatenate(indices)[numpy.concatenate(times).argsort(kind="stable")], keep_in_memory=True
    )
