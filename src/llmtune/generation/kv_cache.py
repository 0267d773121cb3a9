"""Decodes from packed micro-batches: first the prompts, and then one token of each completion at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from llmtune import compat
from llmtune.data.batches import AttentionPlan, MicroBatch, group_for_packing, pack
from llmtune.data.examples import Example, TokenSequence
from llmtune.kernels.fused import compute_type
from llmtune.models.scorer import Scorer


class KVCache:
    """Holds `hidden` and `logits` for each sequence's last token. Use it inside the scorer's `fast_paths`."""

    def __init__(self, scorer: Scorer, prompts: Sequence[list[int]], new_tokens: int, budget: int) -> None:
        self._scorer, self._lengths = scorer, list(map(len, prompts))
        # With every token a target, a micro-batch's positions say where each one went.
        examples = [Example(number, [TokenSequence.labelled(ids)]) for number, ids in enumerate(prompts)]
        groups = group_for_packing(examples, budget)
        batches = [pack([each.sequences[0] for each in group]) for group in groups]
        self._store = _Store(sum(batch.input_ids.numel() for batch in batches) + len(prompts) * new_tokens)
        # This says where each sequence's tokens are in the store.
        self._places = torch.zeros(len(prompts), max(self._lengths) + new_tokens, dtype=torch.long)
        hidden, logits = {}, {}
        for group, batch in zip(groups, batches, strict=True):
            starts, first = batch.positions.split([each.targets for each in group]), self._store.used
            for example, start, end, *last in zip(group, starts, batch.ends, *self._read(batch), strict=True):
                self._places[example.index, : example.tokens] = first + torch.cat([start, end[None]])
                hidden[example.index], logits[example.index] = last
        self.hidden = torch.stack([hidden[number] for number in range(len(prompts))])
        self.logits = torch.stack([logits[number] for number in range(len(prompts))])
        self._store.gives_all = True

    def keep(self, numbers: list[int]) -> None:
        """Keeps only these sequences in the batch."""
        self._places, self._lengths = self._places[numbers], [self._lengths[number] for number in numbers]

    def add(self, tokens: Tensor) -> None:
        """Reads one more token of each sequence."""
        each, positions = torch.arange(len(tokens)), torch.tensor(self._lengths)
        self._places[each, positions] = self._store.used + each
        self._lengths = [length + 1 for length in self._lengths]
        keys = self._places[torch.arange(self._places.shape[1]) <= positions[:, None]]
        plan = AttentionPlan.of([1] * len(tokens), self._lengths, keys)
        self.hidden, self.logits = self._read(
            MicroBatch(tokens[None], each[:0], each[:0], each, positions[None], plan)
        )

    def _read(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        lm, batch = self._scorer.lm, batch.to(self._scorer.placement.device)
        hidden = []

        def at_last_tokens(_: object, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0][:, batch.ends.to(args[0].device)])
            return hidden[0]

        with lm.get_output_embeddings().register_forward_pre_hook(at_last_tokens):
            logits = lm(
                **self._scorer.inputs(batch), use_cache=True, **compat.cache_keyword(self._store)
            ).logits[0]
        self._store.used += batch.input_ids.numel()
        return hidden[0][0].to(batch.ends.device), logits


class _Store(DynamicCache):
    """Stores every token's keys and values in order. A micro-batch's plan picks the ones that it needs."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.used, self.gives_all = 0, False  # a micro-batch of prompts needs only its own keys
        self.slots: Tensor | None = None  # where new tokens go instead, if that is counted on the device
        self._capacity, self._buffers = capacity, dict[int, list[Tensor]]()

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        new = [states[0].transpose(0, 1) for states in (keys, values)]  # [tokens, heads, dim]
        if layer not in self._buffers:
            self._buffers[layer] = [
                each.new_empty(self._capacity, *each.shape[1:], dtype=compute_type(each)) for each in new
            ]
        if self.slots is not None:
            for buffer, states in zip(self._buffers[layer], new, strict=True):
                buffer.index_copy_(0, self.slots, states.to(buffer.dtype))
            return tuple(buffer.transpose(0, 1)[None] for buffer in self._buffers[layer])
        end = self.used + len(new[0])
        for buffer, states in zip(self._buffers[layer], new, strict=True):
            buffer[self.used : end] = states
        start = 0 if self.gives_all else self.used
        return tuple(buffer[start:end].transpose(0, 1)[None] for buffer in self._buffers[layer])
