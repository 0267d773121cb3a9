"""Defines a finished completion, as rewards and metrics see it."""

from dataclasses import dataclass, field
from typing import Any

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import TokenSequence
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    ids: list[int]
    text: str  # without special tokens; in an episode, that of the last turn
    stopped: bool
    notes: dict[str, Any] = field(default_factory=dict)  # a reward's own, kept with the sample
    metrics: dict[str, float] = field(default_factory=dict)  # a reward's own, for the log
    server_logprobs: list[float] = field(default_factory=list)  # of the sampled ids, if a server drew them
    # An episode with tools also has these.
    is_sampled: list[bool] | None = None  # for each id, and false in the tools' results
    messages: list[Message] | None = None  # all that followed the prompt
    environment: Any = None

    @classmethod
    def of(cls, prompt: Prompt, ids: list[int], renderer: ChatRenderer) -> "Completion":
        return cls(prompt, ids, renderer.completion_text(prompt.ids, ids), renderer.has_stopped(ids))

    @property
    def length(self) -> int:
        """Counts the tokens that the model sampled."""
        return sum(self.is_sampled) if self.is_sampled else len(self.ids)

    @property
    def sequence(self) -> TokenSequence:
        """Joins the prompt and the completion, whose sampled tokens are the targets."""
        is_sampled = self.is_sampled or [True] * len(self.ids)
        return TokenSequence(self.prompt.ids + self.ids, [False] * len(self.prompt.ids) + is_sampled)

    @property
    def chat(self) -> Chat:
        """Returns the record's own question with this completion, for a reward model to read."""
        question = self.prompt.question
        messages = list(question.messages)
        prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        first, *rest = self.messages or [{"role": "assistant", "content": self.text}]
        return question.of([*messages, first | {"content": prefill + first["content"]}, *rest])
