"""Defines what every source of rewards is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn
from transformers import TrainerState

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import TokenSequence
from llmtune.data.formats.layouts import Chat
from llmtune.models.value_head import MeanStd


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    ids: list[int]
    text: str  # without special tokens
    stopped: bool
    notes: dict[str, Any] = field(default_factory=dict)  # a reward's own, kept with the sample
    metrics: dict[str, float] = field(default_factory=dict)  # a reward's own, for the log

    @classmethod
    def of(cls, prompt: Prompt, ids: list[int], renderer: ChatRenderer) -> "Completion":
        return cls(prompt, ids, renderer.completion_text(prompt.ids, ids), renderer.has_stopped(ids))

    @property
    def sequence(self) -> TokenSequence:
        """Joins the prompt and the completion, whose tokens are the targets."""
        return TokenSequence.labelled(self.prompt.ids + self.ids, len(self.prompt.ids))

    @property
    def chat(self) -> Chat:
        messages = list(self.prompt.messages)
        prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        reply = {"role": "assistant", "content": prefill + self.text}
        return Chat([*messages, reply], self.prompt.tools, self.prompt.options or {})


class Reward(Protocol):
    name: str  # as the user gave it

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> Sequence[float | None]:
        """Returns a score for each, or None where it does not apply. `budget` is in tokens."""


@dataclass
class LoadedModel:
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
        return self.score([self.encode(each.chat) for each in completions], budget)
