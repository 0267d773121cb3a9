"""What every source of rewards is given, and must answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from transformers import TrainerState

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.formats.layouts import Chat


@dataclass(frozen=True)
class Completion:
    prompt: Example  # as `PromptEncoder` made it
    ids: list[int]
    text: str  # without special tokens
    stopped: bool
    notes: dict[str, Any] = field(default_factory=dict)  # a reward's own, kept with the sample
    figures: dict[str, float] = field(default_factory=dict)  # a reward's own, for the log

    @classmethod
    def of(cls, prompt: Example, ids: list[int], renderer: ChatRenderer) -> "Completion":
        return cls(prompt, ids, renderer.answer_text(prompt.sequences[0].ids, ids), renderer.has_stopped(ids))

    @property
    def sequence(self) -> TokenSequence:
        """The prompt and then the answer, whose tokens are the targets."""
        start = self.prompt.sequences[0].ids
        return TokenSequence.labelled(start + self.ids, len(start))

    @property
    def chat(self) -> Chat:
        answer = {"role": "assistant", "content": self.text}
        return Chat([*self.prompt.extras["messages"], answer], self.prompt.extras["tools"])


class Reward(Protocol):
    name: str  # as the user gave it

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> Sequence[float | None]:
        """A score for each, or None where it does not apply. `budget` is the tokens to take at once."""
