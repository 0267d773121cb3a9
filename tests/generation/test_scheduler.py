"""Runs the scheduler without a model, on pages that hold each token's whole history."""

import math
import random

import pytest

from llmtune.generation.sampling import PartialCompletion
from llmtune.generation.scheduler import SPARE_PAGE, Scheduler

PAGE, STOP = 4, 9


def finish(scheduler, lengths):
    """Returns the size of each step, and the tokens that each prefill read."""
    slots, states, steps, reads = {}, {}, [], []

    def move(source, target):
        states[target] = states.pop(source)

    def advance(index, entry, first):
        tokens = entry.completion.prompt + entry.completion.ids
        assert SPARE_PAGE not in entry.pages and index < scheduler.capacity
        for position in range(len(tokens)):
            slot = entry.pages[position // PAGE], position % PAGE
            if position >= first:
                slots[slot] = tokens[: position + 1]
            assert slots[slot] == tokens[: position + 1]
        is_last = len(entry.completion.ids) + 1 == lengths[entry.completion.seed]
        entry.completion.ids.append(STOP if is_last else entry.completion.seed % 2)

    while scheduler.waiting or scheduler.entries:
        groups = scheduler.admit()
        for group in groups:
            reads.append(scheduler.entries[group[0]].completion.length)
            for index in group:
                states[index] = scheduler.entries[index].completion
                advance(index, scheduler.entries[index], scheduler.entries[index].shared)
        if not groups:
            steps.append(len(running := scheduler.next_step(move)))
            for index, entry in enumerate(running):
                assert states[index] is entry.completion
                advance(index, entry, entry.completion.length - 1)
        scheduler.release_finished(move)
    assert sorted(scheduler.pool.free) == list(range(1, scheduler.pool.count + 1))
    return steps, reads


@pytest.mark.parametrize("max_pages", [0, 16, 40, math.inf])
def test_every_completion_ends_and_sees_only_its_own_history(max_pages):
    for seed in range(60):
        rng = random.Random(seed)
        prompts = [rng.choices([0, 1], [9, 1], k=rng.randint(1, 14)) for _ in range(rng.randint(1, 8))]
        prompts = [prompt for prompt in prompts for _ in range(rng.randint(1, 6))]
        completions = [
            PartialCompletion(prompt, rng.choice([1, 2, 30]), [STOP], number)
            for number, prompt in enumerate(prompts)
        ]
        lengths, batch_size = [rng.randint(1, 40) for _ in prompts], rng.randint(1, 12)
        steps, _ = finish(Scheduler(completions, batch_size, PAGE, max_pages), lengths)
        assert [len(done.ids) for done in completions] == [
            min(done.limit, lengths[done.seed]) for done in completions
        ]
        assert max(steps, default=0) <= batch_size
        if max_pages == math.inf:
            assert steps == sorted(steps, reverse=True)


def test_samples_start_one_by_one_though_their_prompt_is_read_once():
    completions = [PartialCompletion([seed // 8] * 10, 40, [STOP], seed) for seed in range(32)]
    steps, reads = finish(Scheduler(completions, 8, PAGE, math.inf), [4 + seed % 8 * 5 for seed in range(32)])
    assert reads == [10] * 4 and steps[0] == 8 and steps == sorted(steps, reverse=True)


def test_short_completions_leave_their_pages_to_long_ones():
    """A quarter of the pages that all could fill would be reserved by 8 of the 32."""
    completions = [PartialCompletion([seed] * 4, 200, [STOP], seed) for seed in range(32)]
    lengths = [round(20 * 10 ** (seed * 13 % 32 / 31)) for seed in range(32)]
    steps, reads = finish(Scheduler(completions, 32, PAGE, 8 * 51), lengths)
    assert len(steps) == 199 and len(reads) == 32
