"""Reads prompts on packed rows, so that what they share is computed once, and decodes from their keys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from llmtune.data.packing import group_for_packing
from llmtune.data.rows import packed_row
from llmtune.data.sequences import Example, TokenSequence
from llmtune.models.scorer import Scorer


class KeyCache:
    """It ends up as the left-padded cache that the model's own attention takes."""

    def __init__(self, scorer: Scorer, prompts: Sequence[list[int]], budget: int) -> None:
        self._scorer, device = scorer, scorer.placement.device
        self._lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self._width = max(map(len, prompts))
        self._states: list[list[Tensor]] = []  # for each layer, keys and values [prompts, heads, width, dim]
        # With every token a target, a row says where each one went.
        examples = [Example(place, [TokenSequence.labelled(ids)]) for place, ids in enumerate(prompts)]
        with scorer.passing_rows():
            groups = group_for_packing(examples, budget)
            logits = torch.cat([self._read(group) for group in groups])
        self.logits = logits[torch.tensor([each.row for group in groups for each in group]).argsort()]

        self._cache = DynamicCache()  # with no config, so that no window cuts it
        for layer in range(len(self._states)):
            self._cache.update(*self._states.pop(0), layer)

    def keep(self, places: list[int]) -> None:
        """The other sequences leave the batch."""
        kept = torch.tensor(places)
        self._cache.batch_select_indices(kept)
        self._lengths = self._lengths[kept]

    def add(self, tokens: Tensor) -> None:
        """Reads one more token of each sequence, for the `logits` that follow it."""
        self._width += 1
        places = torch.arange(self._width, device=self._lengths.device)
        self.logits = self._scorer.lm(
            input_ids=tokens[:, None],
            position_ids=self._lengths[:, None],
            attention_mask=(places >= self._width - 1 - self._lengths[:, None]).long(),
            cache=self._cache,
            use_cache=True,
        ).logits[:, -1]
        self._lengths = self._lengths + 1

    def _read(self, group: list[Example]) -> Tensor:
        """Stores these prompts' keys and values, and returns the logits at their ends."""
        row = packed_row([each.sequences[0] for each in group]).to(self._lengths.device)
        cache, members = DynamicCache(), [each.row for each in group]
        lm = self._scorer.lm
        with lm.get_output_embeddings().register_forward_pre_hook(
            lambda _, args: args[0][:, row.ends.to(args[0].device)]
        ):
            logits = lm(**self._scorer.inputs(row), use_cache=True, cache=cache).logits[0]

        starts = row.positions.split([each.targets for each in group])
        own = [torch.cat([start, end[None]]) for start, end in zip(starts, row.ends, strict=True)]
        places = pad_sequence(own, batch_first=True, padding_side="left")  # [group, its longest]
        if not self._states:
            self._states = [list(map(self._empty, (layer.keys, layer.values))) for layer in cache.layers]
        for stored, layer in zip(self._states, cache.layers, strict=True):
            for whole, states in zip(stored, (layer.keys, layer.values), strict=True):
                whole[members, :, -places.shape[1] :] = states[0][:, places.to(states.device)].transpose(0, 1)
        return logits

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_zeros(len(self._lengths), like.shape[1], self._width, like.shape[3])
