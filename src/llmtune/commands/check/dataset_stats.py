"""Counts lengths, tokens and end tokens in the whole training set."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import datasets

from llmtune.data.examples import Comparison, Example, to_examples
from llmtune.training.plan import Plan

_BATCH, _SHORTEST_BUCKET = 1024, 16


@dataclass
class DatasetStats:
    examples: int = 0
    sequences: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    lengths: dict[int, int] = field(default_factory=dict)  # sequences, by the next power of two
    ended: int = 0  # sequences whose last trained token stops the saved model
    trains_end: bool = False
    pairs: int = 0
    longer_wins: int = 0


def dataset_stats(plan: Plan, end: int | None, stops: Sequence[int]) -> DatasetStats:
    stats, lengths = DatasetStats(), Counter[int]()
    for example in examples_of(plan.data.train):
        stats.examples += 1
        for sequence in example.sequences:
            lengths[max(1 << (len(sequence.ids) - 1).bit_length(), _SHORTEST_BUCKET)] += 1
            if any(sequence.loss_mask):
                stats.ended += sequence.ids[::-1][sequence.loss_mask[::-1].index(True)] in stops
            stats.trains_end = stats.trains_end or end in sequence.labels
        stats.tokens += example.tokens
        stats.trained_tokens += example.targets
        for better, worse in example.pairs if isinstance(example, Comparison) else ():
            stats.pairs += 1
            stats.longer_wins += len(example.sequences[better].ids) > len(example.sequences[worse].ids)
    stats.sequences, stats.lengths = lengths.total(), dict(sorted(lengths.items()))
    return stats


def examples_of(data: datasets.Dataset) -> Iterator[Example]:
    for batch in data.with_format("arrow").iter(_BATCH):
        yield from to_examples(batch.to_pylist())


def sample_steps(plan: Plan, most: int) -> list[list[Example]]:
    """Draws steps as training does: all of the examples, or enough for `most` steps."""
    data, size = plan.data.train, plan.steps.size
    count = min(len(data), most * size)
    is_shuffled = plan.args.train_sampling_strategy != "sequential"
    order = random.Random(plan.args.seed).sample(range(len(data)), count) if is_shuffled else range(count)
    drawn = list(examples_of(data.select(order, keep_in_memory=True)))
    return [drawn[start : start + size] for start in range(0, count, size)]
