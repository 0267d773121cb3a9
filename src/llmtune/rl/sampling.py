"""Samples answers from the policy."""

from collections.abc import Collection, Sequence
from typing import Protocol

from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.scorer import Scorer, Scores


class Sampler(Protocol):
    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], budget: int) -> list[list[int]]:
        """An answer's ids for each prompt, up to and with its stop token if it reached one.

        They must come from the policy's present weights, at its temperature, with nothing else done to the
        distribution: the loss takes the scorer's probabilities for those that the answer was drawn with.
        """

    def sample_with_scores(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], budget: int
    ) -> tuple[list[list[int]], list[Scores] | None]:
        """The same answers, with the scorer's figures for them if sampling has found those on the way."""


class TransformersSampler:
    def __init__(self, policy: Scorer, stops: Collection[int], max_new_tokens: int, batch_size: int) -> None:
        self._generator = Generator(policy, stops, Decoding(max_new_tokens, policy.temperature), batch_size)

    def sample(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], budget: int = 512
    ) -> list[list[int]]:
        return self._generator.answer(prompts, seeds, budget)

    def sample_with_scores(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], budget: int
    ) -> tuple[list[list[int]], list[Scores] | None]:
        return self._generator.answer_with_scores(prompts, seeds, budget)
