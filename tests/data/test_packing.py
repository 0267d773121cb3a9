import random

import pytest

from llmtune.data.batches import (
    GATHERED_KEY_COST,
    group_for_packing,
    group_for_padding,
    pack,
    pad,
    share_of_rank,
)
from llmtune.data.examples import Example, TokenSequence


def random_examples(seed, count=30):
    """Each sequence starts with a part of an earlier one."""
    rng, sequences = random.Random(seed), [[]]
    for _ in range(count):
        start = rng.choice(sequences)[: rng.randrange(60)]
        sequences.append(start + rng.choices(range(5), k=rng.randrange(2, 25)))
    return [
        Example(row, [TokenSequence(ids, [False] + [True] * (len(ids) - 1))])
        for row, ids in enumerate(sequences[1:])
    ]


def sequences_of(examples):
    return [example.sequences[0] for example in examples]


@pytest.mark.parametrize("seed", range(10))
def test_each_target_is_predicted_from_exactly_its_own_start(seed):
    sequences = sequences_of(random_examples(seed))
    row = pack(sequences)
    plan, tokens, seen = row.plan, row.input_ids[0], []
    for keys, queries in zip(plan.key_index.split(plan.key_lengths), plan.query_lengths, strict=True):
        seen += [tokens[keys[:end]].tolist() for end in range(len(keys) - queries + 1, len(keys) + 1)]
    assert row.position_ids[0].tolist() == [len(context) - 1 for context in seen]
    predicted = [
        [*seen[position], target]
        for position, target in zip(row.positions, row.targets.tolist(), strict=True)
    ]
    assert predicted == [
        sequence.ids[:end] for sequence in sequences for end in range(2, len(sequence.ids) + 1)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_rows_keep_the_budget_and_lose_no_example(seed):
    examples, budget = random_examples(seed), 70
    packed, padded = group_for_packing(examples, budget), group_for_padding(examples, budget)
    for groups in (packed, padded):
        assert sorted(example.index for group in groups for example in group) == list(range(len(examples)))
        assert len(groups) < len(examples)
    for group in packed:
        plan = pack(sequences_of(group)).plan
        gathered = sum(plan.key_lengths) - sum(plan.query_lengths)
        assert len(group) == 1 or sum(plan.query_lengths) + gathered * GATHERED_KEY_COST <= budget
    assert all(len(group) == 1 or pad(sequences_of(group)).input_ids.numel() <= budget for group in padded)


def test_ranks_get_each_example_once_and_about_equal_tokens():
    examples = random_examples(0)
    shares = [share_of_rank(examples, rank, 4) for rank in range(4)]
    assert sorted(example.index for share in shares for example in share) == list(range(len(examples)))
    loads = [sum(example.tokens for example in share) for share in shares]
    assert max(loads) < 1.1 * min(loads)


def test_micro_batches_are_as_even_as_their_number_allows():
    examples = [Example(index, [TokenSequence.labelled([index] * 10)]) for index in range(10)]
    assert [len(group) for group in group_for_packing(examples, 90)] == [5, 5]
