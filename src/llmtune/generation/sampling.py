"""Samples the next token of each completion. Each has its own noise, so none depends on its batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __str__(self) -> str:
        changed = (name for name, value in vars(self).items() if value != getattr(Decoding, name, value))
        parts = [] if self.temperature else ["greedy"]
        parts += [f"{name} {getattr(self, name):g}" for name in changed]
        return ", ".join([*parts, f"up to {self.max_new_tokens} tokens"])


class Draw(NamedTuple):
    ids: list[int]
    logprobs: list[float]  # with which another model than the trainer's drew them, or else empty


@dataclass
class PartialCompletion:
    """Holds a completion while it is generated."""

    prompt: list[int]
    limit: int  # the most tokens that it may have
    stops: Collection[int]
    noise: torch.Generator
    on_token: Callable[[int], None] | None = None
    ids: list[int] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)  # of each token, if they are kept

    @property
    def is_open(self) -> bool:
        return len(self.ids) < self.limit and not (self.ids and self.ids[-1] in self.stops)


def extend(completions: Sequence[PartialCompletion], logits: Tensor, decoding: Decoding) -> Tensor:
    """Adds a token to each completion, from logits [completions, vocabulary], and returns those tokens."""
    scores = logits.to(completions[0].noise.device, torch.float32, copy=True)
    if (penalty := decoding.repetition_penalty) != 1:  # transformers' own would count padding as seen
        for row, completion in zip(scores, completions, strict=True):
            seen = torch.tensor([*{*completion.prompt, *completion.ids}], device=row.device)
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    if decoding.temperature:
        uniform = torch.empty_like(scores)
        for row, completion in zip(uniform, completions, strict=True):
            row.uniform_(generator=completion.noise)
        # The highest score under Gumbel noise is an exact sample.
        scores = _narrowed(scores / decoding.temperature, decoding) - uniform.log_().neg_().log_()
    tokens = scores.argmax(1)
    for completion, token in zip(completions, tokens.tolist(), strict=True):
        completion.ids.append(token)
        if completion.on_token:
            completion.on_token(token)
    return tokens


def _narrowed(scores: Tensor, decoding: Decoding) -> Tensor:
    if decoding.top_k:
        scores = TopKLogitsWarper(decoding.top_k)(None, scores)
    if decoding.top_p < 1:
        scores = TopPLogitsWarper(decoding.top_p)(None, scores)
    return MinPLogitsWarper(decoding.min_p)(None, scores) if decoding.min_p else scores
