"""Divides a step's examples among processes, and then among rows that fit the token budget."""

from collections.abc import Sequence

from llmtune.data.rows import MIN_SHARED
from llmtune.data.sequences import Example, shared_length

# A shared token is computed once, but its keys and values are gathered again for each segment under it.
# They take about this share of the memory that a computed token does.
GATHERED_KEY_COST = 1 / 8


def share_of_rank(examples: Sequence[Example], rank: int, world_size: int) -> list[Example]:
    """Longest first to whoever has least, so that all ranks get about equal tokens."""
    loads, share = [0] * world_size, []
    for example in sorted(examples, key=lambda example: -example.tokens):
        lightest = loads.index(min(loads))
        loads[lightest] += example.tokens
        if lightest == rank:
            share.append(example)
    return share


def group_for_packing(examples: Sequence[Example], budget: int, sharing: bool = True) -> list[list[Example]]:
    """An example is never divided; one that exceeds the budget gets a row of its own."""
    groups: list[list[Example]] = []
    used = 0.0
    # Sorting makes neighbours of the examples that start alike.
    for example in sorted(examples, key=lambda example: example.sequences[0].ids):
        if groups and used + (cost := _cost(example, groups[-1][-1].sequences[-1].ids, sharing)) <= budget:
            groups[-1].append(example)
            used += cost
        else:
            groups.append([example])
            used = _cost(example, [], sharing)
    return groups


def group_for_padding(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """Examples of like length go together, and the budget counts their padding."""
    groups: list[list[Example]] = []
    width = height = 0
    for example in sorted(examples, key=_width, reverse=True):
        height += len(example.sequences)
        if groups and width * height <= budget:
            groups[-1].append(example)
        else:
            groups.append([example])
            width, height = _width(example), len(example.sequences)
    return groups


def _width(example: Example) -> int:
    return max(len(sequence.ids) for sequence in example.sequences)


def _cost(example: Example, after: list[int], sharing: bool) -> float:
    """At least the tokens that the example adds to a row that holds `after`."""
    cost = 0.0
    for sequence in example.sequences:
        # A row may leave the last few tokens of a common prefix unshared.
        shared = max(shared_length(after, sequence.ids) - (MIN_SHARED - 1), 0) * sharing
        cost += len(sequence.ids) - shared * (1 - GATHERED_KEY_COST)
        after = sequence.ids
    return cost
