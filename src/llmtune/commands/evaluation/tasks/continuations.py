"""Computes the log-probability of each of several continuations of a context."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from llmtune.data.examples import Example, TokenSequence
from llmtune.models.wrapper import ModelWrapper

Candidates = tuple[list[int], list[list[int]]]  # a context, and its continuations


@torch.no_grad()
def continuation_logprobs(
    model: ModelWrapper, questions: Sequence[Candidates], budget: int
) -> list[list[float]]:
    """Scores the continuations. A last token is never read, so one-token ones need only the context."""
    examples = [
        Example(
            index, [TokenSequence.labelled(context + list(start), len(context)) for start in _starts(choices)]
        )
        for index, (context, choices) in enumerate(questions)
    ]
    by_question: dict[int, list[float]] = {}
    with model.eval().fast_paths():
        for group in model.group(examples, budget):
            by_question.update(_score_micro_batch(model, group, questions))
    return [by_question[index] for index in range(len(questions))]


def _starts(choices: list[list[int]]) -> list[tuple[int, ...]]:
    return list(dict.fromkeys(tuple(ids[:-1]) for ids in choices))


def _score_micro_batch(
    model: ModelWrapper, group: list[Example], questions: Sequence[Candidates]
) -> Iterator[tuple[int, list[float]]]:
    batch, choices = model.collate(group), [questions[example.index][1] for example in group]
    read_from, first = [], 0  # for each choice, the sequence that holds all but its last token
    for endings in choices:
        starts = _starts(endings)
        read_from += [first + starts.index(tuple(ids[:-1])) for ids in endings]
        first += len(starts)
    last_tokens = batch.targets.new_tensor([ids[-1] for endings in choices for ids in endings])
    positions = torch.cat([batch.positions, batch.ends[read_from]])
    batch = replace(batch, positions=positions, targets=torch.cat([batch.targets, last_tokens]))

    sizes = [len(start) for endings in choices for start in _starts(endings)]
    *earlier, last = model(batch).logprobs.split([*sizes, len(read_from)])
    totals = torch.stack([logprobs.sum() for logprobs in earlier])[read_from] + last
    for example, scores in zip(group, totals.split(list(map(len, choices))), strict=True):
        yield example.index, scores.tolist()
