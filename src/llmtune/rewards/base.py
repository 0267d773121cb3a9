"""Defines what every source of rewards is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import nn
from transformers import TrainerState

from llmtune.data.formats.layouts import Chat
from llmtune.generation.completion import Completion
from llmtune.models.value_head import MeanStd


class Reward(Protocol):
    name: str  # as the user gave it

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> Sequence[float | None]:
        """Returns a score for each, or None where it does not apply. `budget` is in tokens."""


@dataclass
class LoadedRewardModel:
    """Holds a reward model whose weights are in memory."""

    name: str
    module: nn.Module
    description: str
    encode: Callable[[Chat], list[int]]
    score: Callable[[Sequence[list[int]], int], list[float]]  # from encoded chats and a token budget
    score_stats: MeanStd | None = None  # as they were when its training ended

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState | None, budget: int
    ) -> list[float]:
        return self.score([self.encode(completion.chat) for completion in completions], budget)
