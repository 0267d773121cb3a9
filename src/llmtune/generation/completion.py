"""Defines a finished completion, as rewards and metrics see it."""

from dataclasses import dataclass, field
from typing import Any

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import TokenSequence
from llmtune.data.formats.layouts import Chat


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
