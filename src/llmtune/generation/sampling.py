"""Samples the next token of each completion. Each has its own noise, so none depends on its batch."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from llmtune.data.batches import to_device
from llmtune.data.images.ids import without_images
from llmtune.models.output import Output

_BLOCK = 256  # tokens of the vocabulary
# These are SplitMix64's constants (Steele et al., 2014), as signed integers.
_STRIDE, *_MULTIPLIERS = (
    number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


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


class SampledTokens(NamedTuple):
    ids: list[int]  # with the stop token
    logprobs: list[float]  # with which another model than the trainer's sampled them, or else empty
    output: Output | None = None  # what `ModelWrapper.infer` would give


class Sampler(Protocol):
    """This is what rollouts ask of an engine: the native `Generator`, or vLLM's servers."""

    decoding: Decoding

    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        micro_batch_tokens: int,
        limits: Sequence[int] | None = None,
        wants_output: bool = False,
    ) -> list[SampledTokens]:
        """`limits` give each prompt its own `max_new_tokens`.

        An engine gives an output only if that is exact and costs it nothing.
        """


@dataclass
class PartialCompletion:
    """Holds a completion while it is generated."""

    prompt: list[int]
    limit: int  # the most tokens that it may have
    stops: Collection[int]
    seed: int
    on_token: Callable[[int], None] | None = None
    on_end: Callable[[], object] | None = None
    ids: list[int] = field(default_factory=list)
    outputs: list[list[float]] = field(default_factory=list)  # of each token, if they are kept
    shift: int = 0  # of its positions from its indices, where an image takes fewer positions than tokens
    placeholder: int | None = None  # is never sampled, because a model reads it as a part of an image

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def is_open(self) -> bool:
        return len(self.ids) < self.limit and not (self.ids and self.ids[-1] in self.stops)


def extend(completions: Sequence[PartialCompletion], logits: Tensor, decoding: Decoding) -> Tensor:
    """Adds a token to each completion, from logits [completions, vocabulary], and returns those tokens."""
    logits = logits.float()
    if (placeholder := completions[0].placeholder) is not None:
        logits = logits.masked_fill(
            torch.arange(logits.shape[1], device=logits.device) == placeholder, -math.inf
        )
    if (penalty := decoding.repetition_penalty) != 1:
        seen = [without_images({*completion.prompt, *completion.ids}) for completion in completions]
        logits = _penalised(logits, seen, penalty)
    if decoding.temperature:
        tokens = sample_tokens(completions, _truncated(logits / decoding.temperature, decoding))
    else:
        tokens = logits.argmax(1)
    for completion, token in zip(completions, tokens.tolist(), strict=True):
        completion.ids.append(token)
        if completion.on_token:
            completion.on_token(token)
        if completion.on_end and not completion.is_open:
            completion.on_end()
    return tokens


def sample_tokens(completions: Sequence[PartialCompletion], logits: Tensor) -> Tensor:
    """Samples a block of the vocabulary and then a token in it, which is exact and needs little noise.

    The top logit under Gumbel noise is a sample. The noise is a hash of each completion's seed, because a GPU
    would launch a kernel for each of their generators.
    """
    blocks = pad(logits, (0, -logits.shape[1] % _BLOCK), value=-math.inf).unflatten(1, (-1, _BLOCK))
    count, device = _BLOCK + blocks.shape[1], logits.device
    counters = torch.tensor([(completion.seed, len(completion.ids)) for completion in completions])
    seeds, steps = to_device(counters, device).T
    noise = _gumbel(seeds[:, None], steps[:, None] * count + torch.arange(1, count + 1, device=device))
    block = (blocks.logsumexp(2) + noise[:, _BLOCK:]).argmax(1)
    within = blocks[torch.arange(len(block), device=device), block]
    return block * _BLOCK + (within + noise[:, :_BLOCK]).argmax(1)


def _gumbel(seeds: Tensor, indices: Tensor) -> Tensor:
    """Returns the noise at those indices of each seed's stream."""
    bits = seeds + indices * _STRIDE
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        bits = (bits ^ (bits >> shift) & (2 ** (64 - shift) - 1)) * multiplier
    uniform = ((bits >> 41) + 2**22 + 0.5) / 2**23  # from the top 23 bits, and never 0 or 1 in fp32
    return -(-uniform.log()).log()


def _penalised(logits: Tensor, seen: list[list[int]], penalty: float) -> Tensor:
    """Fills each row up with its own first token, where transformers would count padding as seen."""
    width = max(map(len, seen))
    ids = to_device(torch.tensor([row + row[:1] * (width - len(row)) for row in seen]), logits.device)
    return RepetitionPenaltyLogitsProcessor(float(penalty))(ids, logits)


def _truncated(logits: Tensor, decoding: Decoding) -> Tensor:
    if decoding.top_k:
        logits = TopKLogitsWarper(decoding.top_k)(None, logits)
    if decoding.top_p < 1:
        logits = TopPLogitsWarper(decoding.top_p)(None, logits)
    return MinPLogitsWarper(decoding.min_p)(None, logits) if decoding.min_p else logits
