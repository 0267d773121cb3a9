"""Counts lengths, duplicates and overlap in the whole training set, using 16 bytes for each example."""

import hashlib
import random
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import datasets
import numpy

from llmtune.data.examples import Comparison, Example, shared_length, to_examples
from llmtune.training.plan import Plan

_BATCH, _SHORTEST_BUCKET = 1024, 16


@dataclass
class DatasetStats:
    examples: int = 0
    sequences: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    lengths: dict[int, int] = field(default_factory=dict)  # sequences, by the next power of two
    duplicates: int = 0  # examples that repeat an earlier one
    ended: int = 0  # sequences whose last trained token stops the saved model
    trains_end: bool = False
    pairs: int = 0
    longer_wins: int = 0
    overlap: dict[str, dict[str, int]] = field(default_factory=dict)  # by evaluation set


def dataset_stats(plan: Plan, end: int | None, stops: Sequence[int]) -> DatasetStats:
    stats, lengths, example_keys, prompt_keys = DatasetStats(), Counter[int](), array("q"), array("q")
    for example in examples_of(plan.data.train):
        stats.examples += 1
        example_keys.append(_example_key(example))
        prompt_keys.append(_prompt_key(example))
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
    stats.duplicates = len(example_keys) - len(numpy.unique(example_keys))
    for name, held_out in plan.data.evaluation.items():
        keys = [(_example_key(example), _prompt_key(example)) for example in examples_of(held_out)]
        eval_keys, eval_prompt_keys = zip(*keys, strict=True)
        stats.overlap[name or "evaluation"] = {
            "examples": len(keys),
            "in_training": int(numpy.isin(eval_keys, example_keys).sum()),
            "prompt_in_training": int(numpy.isin(eval_prompt_keys, prompt_keys).sum()),
        }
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


def _example_key(example: Example) -> int:
    return _key([*(sequence.ids for sequence in example.sequences), *example.sequences[0].context])


def _key(parts: Iterable[Sequence[int]]) -> int:
    content = b"|".join(array("q", ids).tobytes() for ids in parts)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def _prompt_key(example: Example) -> int:
    """Hashes what comes before the last completion, or all of a text that has no prompt."""
    sequence = example.sequences[-1]
    end = len(sequence.ids)
    if isinstance(example, Comparison):
        end = shared_length(sequence.ids, example.sequences[0].ids)
    elif any(sequence.loss_mask):
        backwards = sequence.loss_mask[::-1]
        end -= backwards.index(False, backwards.index(True))
    return _key([sequence.ids[: end if end > 1 else None], *sequence.context])
