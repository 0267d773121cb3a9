"""Mixes the training sets, and says what share each one has."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import datasets
import numpy
from numpy.typing import NDArray

from llmtune.core.config.data_options import DataConfig
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)

Rows = NDArray[numpy.int64]


class Supply(NamedTuple):
    """A supply is what one set gives to an epoch, or to the first window of a stream."""

    name: str
    examples: int
    tokens: int  # that are trained, or all of them where none has a label
    size: int | None  # the set's examples, if they are known


class Share(NamedTuple):
    name: str
    example_share: float
    token_share: float
    repeats: float | None  # how often the run trains on each of the set's examples, on average

    def describe(self, tokens: str) -> str:
        shares = f"{self.name}: {self.example_share:.1%} of examples, {self.token_share:.1%} of {tokens}"
        return shares if self.repeats is None else f"{shares}; {self.repeats:,.2f} passes over it in the run"


def shares_of(supplies: Sequence[Supply], examples_in_run: float) -> list[Share]:
    examples = sum(supply.examples for supply in supplies)
    tokens = sum(supply.tokens for supply in supplies)
    return [
        Share(
            supply.name,
            supply.examples / examples,
            supply.tokens / tokens,
            supply.size and supply.examples / examples * examples_in_run / supply.size,
        )
        for supply in supplies
    ]


def mix(
    sets: Sequence[datasets.Dataset],
    rows: Sequence[Rows],
    names: Sequence[str],
    config: DataConfig,
    seed: int,
) -> tuple[datasets.Dataset, list[Supply]]:
    """Joins these rows of each set. When interleaved, each has its share, spread evenly over an epoch."""
    tokens = [examples.data["trained_length"].to_numpy() for examples in sets]
    chosen = _interleaved(rows, tokens, names, config, seed) if config.interleaves else rows
    supplies = [
        Supply(name, len(part), int(lengths[part].sum()), len(numpy.unique(available)))
        for name, part, lengths, available in zip(names, chosen, tokens, rows, strict=True)
    ]
    firsts = numpy.cumsum([0, *map(len, sets[:-1])])
    indices = numpy.concatenate([first + part for first, part in zip(firsts, chosen, strict=True)])
    if config.interleaves:
        times = numpy.concatenate([(numpy.arange(len(part)) + 0.5) / len(part) for part in chosen])
        indices = indices[times.argsort(kind="stable")]
    return datasets.concatenate_datasets(list(sets)).select(indices, keep_in_memory=True), supplies


def _interleaved(
    rows: Sequence[Rows], tokens: Sequence[Rows], names: Sequence[str], config: DataConfig, seed: int
) -> list[Rows]:
    """Returns each set's rows in an epoch. `tokens` has the trained tokens of each row."""
    if not all(sizes := list(map(len, rows))):
        raise UsageError("--val_size leaves one of the sets no example to interleave. Lower it.")
    weights = config.weights
    if config.interleave_by == "tokens":
        weights = [
            weight / lengths[part].mean() for weight, lengths, part in zip(weights, tokens, rows, strict=True)
        ]
    pick = min if config.mix_strategy == "interleave_under" else max
    scale = pick(size / weight for size, weight in zip(sizes, weights, strict=True))
    generator, chosen = numpy.random.default_rng(seed), []
    for part, size, name, weight in zip(rows, sizes, names, weights, strict=True):
        if (count := max(round(scale * weight), 1)) < size:
            logger.warning("Interleaving takes %d examples an epoch from the %d of %s.", count, size, name)
        chosen.append(numpy.resize(generator.permutation(part), count))
    return chosen
