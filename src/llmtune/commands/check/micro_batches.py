"""Packs a sample of a run's steps, to learn what its micro-batches will be like."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmtune.commands.check.dataset_stats import sample_steps
from llmtune.data.batches import group_for_packing, group_for_padding, pack, share_of_rank
from llmtune.data.examples import Example, TokenSequence
from llmtune.training.memory.deployment import Deployment
from llmtune.training.plan import Plan
from llmtune.training.schedule import RolloutSchedule

_MOST_STEPS, _MOST_TOKENS = 500, 2_000_000


@dataclass(frozen=True)
class MicroBatches:
    largest: list[Example]
    largest_tokens: int
    typical: list[Example]  # half of all tokens are in smaller ones
    typical_tokens: int
    typical_per_step: float  # as many of that one would have the tokens of a rank's step
    per_step: float
    share_saved: float  # of the tokens, by computing shared prefixes once


def sample_micro_batches(plan: Plan, deployment: Deployment, budget: int, packs: bool) -> MicroBatches:
    schedule, shares = plan.stage.schedule, packs and not plan.config.shift_attn
    budget *= deployment.sequence_size

    def batches_of(step: Sequence[Example]) -> Iterator[tuple[int, list[Example]]]:
        shard = share_of_rank(step, 0, max(deployment.processes // deployment.sequence_size, 1))
        parts = [
            part
            for example in shard
            for part in (_completed(example, schedule) if schedule.new_tokens else example.parts())
        ]
        for group in group_for_packing(parts, budget, shares) if packs else group_for_padding(parts, budget):
            sequences = [sequence for example in group for sequence in example.sequences]
            yield pack(sequences).input_ids.numel() if shares else _length(sequences, packs), group

    count = min(max(_MOST_TOKENS // (plan.steps.size * plan.most_example_tokens), 1), _MOST_STEPS)
    steps = sample_steps(plan, count)
    batches = sorted((batch for step in steps for batch in batches_of(step)), key=lambda batch: batch[0])
    running = list(itertools.accumulate(size for size, _ in batches))
    typical_tokens, typical = batches[bisect.bisect_left(running, running[-1] / 2)]
    largest_tokens, largest = max(
        [batches[-1], *batches_of([plan.largest_example])], key=lambda batch: batch[0]
    )
    unshared = sum(example.tokens for _, group in batches for example in group)
    return MicroBatches(
        largest,
        largest_tokens,
        typical,
        typical_tokens,
        typical_per_step=running[-1] / typical_tokens / len(steps),
        per_step=len(batches) / len(steps),
        share_saved=max(1 - running[-1] / unshared, 0),
    )


def _length(sequences: Sequence[TokenSequence], packed: bool) -> int:
    lengths = [len(sequence.ids) for sequence in sequences]
    return sum(lengths) if packed else max(lengths) * len(lengths)


def _completed(example: Example, schedule: RolloutSchedule) -> list[Example]:
    """Returns a prompt with each of the longest completions that it could get."""
    prompt = example.sequences[0].ids
    completions = ([token] * schedule.new_tokens for token in range(schedule.completions))
    return [
        Example(example.index, [TokenSequence.labelled(prompt + ids, len(prompt))]) for ids in completions
    ]
