"""Gives each sequence the RoPE frequencies of its own length, under longrope and dynamic scaling.

transformers takes them from the highest position in a pass, so one long sequence would change the others.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from llmtune.core.compat import tree_map
from llmtune.data.batches import TokenBatch, to_device
from llmtune.models.loading.rope import rope_of
from llmtune.models.modules import prefix_length, text_modules, without_peft

KEYWORD = "sequence_lengths"  # for each token, the length of the sequence that it is in


class AdaptiveRope:
    def __init__(self, lm: PreTrainedModel | PeftModel) -> None:
        rope, text = rope_of(lm.config), lm.config.get_text_config()
        self._is_dynamic, self._prefix = rope["rope_type"] == "dynamic", prefix_length(lm)
        self._original: int = (
            text.max_position_embeddings if self._is_dynamic else rope["original_max_position_embeddings"]
        )
        self._parents = {
            child: parent
            for parent in text_modules(without_peft(lm)).values()
            for child in parent.children()
            if hasattr(child, "rope_type")
        }
        self._lengths: Tensor | None = None

    @classmethod
    def of(cls, lm: PreTrainedModel | PeftModel) -> "AdaptiveRope | None":
        return cls(lm) if rope_of(lm.config).get("rope_type") in ("dynamic", "longrope") else None

    def span(self, length: Any) -> Any:
        """Takes a number or a tensor. Sequences with one span have the same frequencies."""
        excess = length + self._prefix - self._original
        return self._original + (excess > 0) * (excess if self._is_dynamic else 1)

    def outdates_keys(self, length: int) -> bool:
        """Tells whether a sequence that has grown to this length has just left longrope's short factors."""
        return not self._is_dynamic and self.span(length) > self.span(length - 1)

    def inputs(self, batch: TokenBatch) -> dict[str, Tensor]:
        lengths = [0] * (batch.split.tokens if batch.split else batch.input_ids.numel())
        for indices in batch.token_indices:
            for index in indices:
                lengths[index] = len(indices)
        local = batch.split.shard(lengths) if batch.split else torch.tensor(lengths)
        return {KEYWORD: to_device(local.view(batch.input_ids.shape), batch.input_ids.device)}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for parent in set(self._parents.values()):
                stack.enter_context(parent.register_forward_pre_hook(self._take_lengths, with_kwargs=True))
            for rotary in self._parents:
                stack.enter_context(rotary.register_forward_hook(self._replace_tables, with_kwargs=True))
            yield

    def _take_lengths(self, _: nn.Module, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._lengths = keywords.pop(KEYWORD, None)
        return args, keywords

    def _replace_tables(self, rotary: nn.Module, args: Any, keywords: dict[str, Any], tables: Any) -> Any:
        return tables if self._lengths is None else self._by_span(rotary, self._lengths, *args, **keywords)

    def _by_span(
        self, rotary: nn.Module, lengths: Tensor, x: Tensor, position_ids: Tensor, *args: Any, **keywords: Any
    ) -> Any:
        """Has the model compute its tables [..., tokens, size] for each span, and picks each token's row."""
        spans = (self.span(lengths) * (lengths > 0)).to(position_ids.device)  # padding has none

        def tables_for(span: int) -> Any:
            # One more position sets the frequencies, also where this rank lacks a sequence's last token.
            positions = pad(position_ids * (spans == span), (0, 1), value=span - 1)
            return tree_map(lambda table: table[..., :-1, :], rotary.forward(x, positions, *args, **keywords))

        longer = [self._original + 1]
        if self._is_dynamic:
            tables_for(1)  # it keeps the frequencies of the longest sequence, until a short one comes
            longer = spans[spans > self._original].unique().tolist()
        tables = tables_for(self._original)
        for span in longer:
            tables = tree_map(partial(torch.where, (spans == span)[..., None]), tables_for(span), tables)
        return tables
