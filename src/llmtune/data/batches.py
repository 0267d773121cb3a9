"""Divides examples into micro-batches, and lays each out as the input of one forward pass."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llmtune.data.examples import Context, Example, TokenSequence, shared_length
from llmtune.distributed.mesh import ALONE, Axis
from llmtune.distributed.sequence import Split

Item = TypeVar("Item", bound=Example)

# Sharing fewer tokens than this saves less than the extra segment costs.
MIN_SHARED = 8
_GROUPS = 4  # in shifted attention


@dataclass(frozen=True)
class AttentionPlan:
    """Segment i of a micro-batch attends to its keys, with a causal mask aligned at their end.

    Its keys are its ancestors' tokens and then its own, as variable-length flash kernels expect.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: Tensor  # [segments + 1], the running sums of the lengths, int32
    key_bounds: Tensor
    key_index: Tensor | None  # [sum(key_lengths)] indices of tokens; None if nothing is shared
    parents: Sequence[int | None] = ()  # the earlier segment that each one continues, for recurrent layers

    @cached_property
    def masks(self) -> dict[Any, Any]:
        """Caches the masks that all layers use. It is not a field, so a copy of the plan starts empty."""
        return {}

    @classmethod
    def of(
        cls,
        queries: list[int],
        keys: list[int],
        key_index: Tensor | None = None,
        parents: Sequence[int | None] = (),
    ) -> "AttentionPlan":
        return cls(queries, keys, _bounds(queries), _bounds(keys), key_index, parents)

    def to(self, device: torch.device) -> "AttentionPlan":
        return _moved(self, device)


@dataclass(frozen=True)
class TokenBatch:
    """A micro-batch is one forward pass. `positions` index the flattened tokens that predict `targets`."""

    input_ids: Tensor  # [1, tokens] packed; [sequences, longest] padded
    positions: Tensor  # [targets]
    targets: Tensor  # [targets]
    ends: Tensor  # [sequences], the place of each one's last token
    token_indices: Sequence[Sequence[int]]  # the places of all of each one's tokens
    position_ids: Tensor | None = None  # packed only
    plan: AttentionPlan | None = None  # packed only
    shifted_plan: AttentionPlan | None = None  # for the second half of the heads, in shifted attention
    attention_mask: Tensor | None = None  # padded only
    contexts: "Contexts | None" = None
    split: Split | None = None  # with one, the tensors are this rank's part, and the rest is whole

    def to(self, device: torch.device) -> "TokenBatch":
        return _moved(self, device)


@dataclass(frozen=True)
class Contexts:
    """Holds the distinct contexts of a micro-batch, whose chunks are the sequences of another."""

    chunks: TokenBatch
    token_indices: Tensor  # [chunks, longest], where each chunk's tokens are in that one, and then -1
    owners: Tensor  # [chunks], the context that each is a part of
    of_tokens: Tensor  # the context of each of the micro-batch's own tokens

    @classmethod
    def of(cls, contexts: Sequence[Context], collate: "Collate", of_tokens: Sequence[int] = ()) -> "Contexts":
        chunks = [TokenSequence.unlabelled(list(chunk)) for context in contexts for chunk in context]
        batch = collate(chunks)
        token_indices = [torch.tensor(indices) for indices in batch.token_indices]
        owners = [number for number, context in enumerate(contexts) for _ in context]
        return cls(
            batch, pad_sequence(token_indices, True, -1), torch.tensor(owners), torch.tensor(of_tokens)
        )

    def to(self, device: torch.device) -> "Contexts":
        return _moved(self, device)


Collate = Callable[[Sequence[TokenSequence]], TokenBatch]
Span = Callable[[int], int]  # of a sequence's length. RoPE differs between sequences that differ in it.


def one_span(_: int) -> int:
    return 0


def pack(sequences: Sequence[TokenSequence], axis: Axis = ALONE, span: Span = one_span) -> TokenBatch:
    """Lays the sequences out as a forest, in which a shared prefix is one segment. An `axis` splits it."""
    tokens: list[int] = []
    position_ids: list[int] = []
    token_indices: list[list[int]] = [[] for _ in sequences]  # where each sequence's tokens end up
    query_lengths, keys, parents = [], [], list[int | None]()

    # Under another context or span the same tokens have other keys, so each starts trees of its own.
    orders = [_order(sequence, span) for sequence in sequences]
    ordered = sorted(range(len(sequences)), key=orders.__getitem__)
    forests = itertools.groupby(ordered, lambda index: orders[index][:2])
    pending: list[tuple[int | None, int, list[int]]] = [(None, 0, list(alike)) for _, alike in forests]
    while pending:
        parent, start, members = pending.pop()  # in order, and all with the same first `start` tokens
        openings = {index: sequences[index].ids[start : start + MIN_SHARED] for index in members}
        for _, alike in itertools.groupby(members, key=openings.get):
            branch = list(alike)
            first, last = sequences[branch[0]].ids, sequences[branch[-1]].ids
            end = len(first) if first is last else shared_length(first, last)
            for index in branch:
                token_indices[index] += range(len(tokens), len(tokens) + end - start)
            tokens += first[start:end]
            position_ids += range(start, end)
            query_lengths.append(end - start)
            keys.append(token_indices[branch[0]].copy())
            parents.append(parent)
            if longer := [index for index in branch if len(sequences[index].ids) > end]:
                pending.append((len(parents) - 1, end, longer))

    key_lengths = [len(segment) for segment in keys]
    key_index = None if key_lengths == query_lengths else torch.tensor(list(itertools.chain(*keys)))
    plan = AttentionPlan.of(query_lengths, key_lengths, key_index, parents)
    if axis.size > 1:
        positions, targets, ends = _mark_lists(sequences, token_indices)
        split = Split(len(tokens), positions, ends, axis)
        marks = split.targets.indices, split.targets.shard(_as_ids(targets)), split.ends.indices
        return TokenBatch(
            split.shard(tokens), *marks, token_indices, split.shard(position_ids), plan, split=split
        )
    batch = TokenBatch(
        torch.tensor([tokens]), *_marks(sequences, token_indices), torch.tensor([position_ids]), plan
    )
    return _with_contexts(batch, sequences, partial(pack, span=span))


def pack_shifted(sequences: Sequence[TokenSequence]) -> TokenBatch:
    """Packs for LongLoRA, which attends within quarters of a sequence. Half the heads shift by an eighth.

    Moving the boundaries, rather than rolling the tokens, keeps the first tokens from seeing the last.
    """
    lengths = [len(sequence.ids) for sequence in sequences]
    token_indices = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]

    def plan(offset: float) -> AttentionPlan:
        groups, parents = list[int](), list[int | None]()
        for length in lengths:
            size = math.ceil(length / _GROUPS)
            cuts = sorted({0, *range(int(size * offset), length, size), length})
            parents += [None, *range(len(groups), len(groups) + len(cuts) - 2)]
            groups += [end - start for start, end in itertools.pairwise(cuts)]
        return AttentionPlan.of(groups, groups, None, parents)

    tokens = torch.tensor([[token for sequence in sequences for token in sequence.ids]])
    position_ids = torch.cat([torch.arange(length) for length in lengths])[None]
    return TokenBatch(tokens, *_marks(sequences, token_indices), position_ids, plan(0), plan(0.5))


def pad(sequences: Sequence[TokenSequence]) -> TokenBatch:
    """Pads on the right, where no causal layer of any kind can carry padding into a real token."""
    lengths = [len(sequence.ids) for sequence in sequences]
    width = max(lengths)
    input_ids = torch.tensor([sequence.ids + [0] * (width - len(sequence.ids)) for sequence in sequences])
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    token_indices = [range(index * width, index * width + length) for index, length in enumerate(lengths)]
    batch = TokenBatch(input_ids, *_marks(sequences, token_indices), attention_mask=mask.long())
    return _with_contexts(batch, sequences, pad)


def _order(sequence: TokenSequence, span: Span) -> tuple[Context, int, list[int]]:
    return sequence.context, span(len(sequence.ids)), sequence.ids


def _with_contexts(batch: TokenBatch, sequences: Sequence[TokenSequence], collate: Collate) -> TokenBatch:
    if not any(sequence.context for sequence in sequences):
        return batch
    numbers, of_tokens = dict[Context, int](), [-1] * batch.input_ids.numel()
    for sequence, indices in zip(sequences, batch.token_indices, strict=True):
        number = numbers.setdefault(sequence.context, len(numbers))
        for index in indices:
            of_tokens[index] = number
    return replace(batch, contexts=Contexts.of(list(numbers), collate, of_tokens))


def _marks(
    sequences: Sequence[TokenSequence], token_indices: Sequence[Sequence[int]]
) -> tuple[Tensor, Tensor, Tensor, Sequence[Sequence[int]]]:
    positions, targets, ends = map(_as_ids, _mark_lists(sequences, token_indices))
    return positions, targets, ends, token_indices


def _mark_lists(
    sequences: Sequence[TokenSequence], token_indices: Sequence[Sequence[int]]
) -> tuple[list[int], list[int], list[int]]:
    positions: list[int] = []
    targets: list[int] = []
    for sequence, indices in zip(sequences, token_indices, strict=True):
        positions += itertools.compress(indices, sequence.loss_mask[1:])
        targets += itertools.compress(sequence.ids[1:], sequence.loss_mask[1:])
    return positions, targets, [indices[-1] for indices in token_indices]


def _as_ids(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long)


def _bounds(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, so that the host prepares the next micro-batch while the GPU works."""
    if device.type != "cuda":
        return tensor.to(device)
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def tensor_like(values: Sequence[Any], other: Tensor) -> Tensor:
    """Does what `other.new_tensor(values)` does, without waiting for a GPU."""
    return to_device(torch.tensor(values, dtype=other.dtype), other.device)


def _moved(holder: Any, device: torch.device) -> Any:
    fields = vars(holder).items()
    tensors = {name: to_device(value, device) for name, value in fields if isinstance(value, Tensor)}
    parts = {
        name: value.to(device)
        for name, value in fields
        if isinstance(value, AttentionPlan | Contexts | TokenBatch)
    }
    return replace(holder, **tensors, **parts)


# A shared token is computed once, but its keys and values are gathered again for each segment under it.
# They take about this share of the memory that a computed token does.
GATHERED_KEY_COST = 1 / 8
_CONTEXT_COST = 1 / 8  # of a context's token, which keeps nothing of the model's for the backward pass


def share_of_rank(examples: Sequence[Item], rank: int, world_size: int) -> list[Item]:
    """Returns a rank's examples. The longest go first, each to the rank with the fewest tokens so far."""
    loads, share = [0] * world_size, []
    for example in sorted(examples, key=lambda example: -example.tokens):
        lightest = loads.index(min(loads))
        loads[lightest] += example.tokens
        if lightest == rank:
            share.append(example)
    return share


def group_for_packing(
    examples: Sequence[Example], budget: int, sharing: bool = True, span: Span = one_span
) -> list[list[Example]]:
    """Groups whole examples into packed micro-batches. One that exceeds the budget gets its own.

    The micro-batches are as even as their number allows, because a small one costs nearly a large one's time.
    """
    # Sorting makes neighbours of the examples that start alike.
    ordered = sorted(examples, key=lambda example: _order(example.sequences[0], span))
    nothing = TokenSequence([], [])
    alone = [_cost(example, nothing, sharing, span) for example in ordered]
    added = [
        _cost(example, before.sequences[-1], sharing, span) for before, example in itertools.pairwise(ordered)
    ]

    def grouped(limit: int) -> list[list[Example]]:
        groups, used = [ordered[:1]], alone[0]
        for example, cost_alone, cost in zip(ordered[1:], alone[1:], added, strict=True):
            if (used := used + cost) <= limit:
                groups[-1].append(example)
            else:
                groups.append([example])
                used = cost_alone
        return groups

    if not ordered:
        return []
    count = len(grouped(budget))
    return grouped(bisect.bisect_left(range(budget), True, key=lambda limit: len(grouped(limit)) <= count))


def group_for_padding(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """Groups examples of similar length into padded micro-batches. The budget counts the padding."""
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


def _cost(example: Example, after: TokenSequence, sharing: bool, span: Span) -> float:
    """Returns an upper bound on the tokens that the example adds to a micro-batch that holds `after`."""
    cost = 0.0
    for sequence in example.sequences:
        # A micro-batch may leave the last few tokens of a common prefix unshared.
        shared = max(shared_length(after.ids, sequence.ids) - (MIN_SHARED - 1), 0)
        shared *= sharing and span(len(after.ids)) == span(len(sequence.ids))
        if sequence.context != after.context:
            shared, cost = 0, cost + _CONTEXT_COST * sum(map(len, sequence.context))
        cost += len(sequence.ids) - shared * (1 - GATHERED_KEY_COST)
        after = sequence
    return cost
