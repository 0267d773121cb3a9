"""Defines a finished completion, as rewards and metrics see it."""

import functools
from dataclasses import dataclass, field
from typing import Any

from llmtune.data.chat.reasoning import REASONING
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import TokenSequence
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message
from llmtune.result import ToolCall

_reader_of = functools.lru_cache(maxsize=1)(ResponseReader)  # which searches once for its response template


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    ids: list[int]
    text: str  # the answer, without reasoning and special tokens; in an episode, that of the last turn
    stopped: bool
    notes: dict[str, Any] = field(default_factory=dict)  # a reward's own, kept with the sample
    metrics: dict[str, float] = field(default_factory=dict)  # a reward's own, for the log
    server_logprobs: list[float] = field(default_factory=list)  # of the sampled ids, if a server drew them
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None  # if the prompt has tools, and the template's calls can be read
    raw_text: str | None = None  # with any reasoning and its tags
    has_own_tags: bool = False  # the template knows no reasoning, so the prompt has asked for the tags
    # An episode with tools also has these.
    is_sampled: list[bool] | None = None  # for each id, and false in the tools' results
    messages: list[Message] | None = None  # all that followed the prompt
    environment: Any = None

    @classmethod
    def of(cls, prompt: Prompt, ids: list[int], renderer: ChatRenderer) -> "Completion":
        answer, reader = renderer.answers.read(prompt.ids, ids), _reader_of(renderer)
        has_calls = prompt.tools and reader.template
        return cls(
            prompt,
            ids,
            answer.text,
            renderer.has_stopped(ids),
            reasoning=answer.reasoning,
            tool_calls=reader.read(prompt.ids, ids, prompt.tools).tool_calls if has_calls else None,
            raw_text=renderer.completion_text(prompt.ids, ids),
            has_own_tags=not renderer.reasoning.is_native,
        )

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
        """Returns the record's own question with this answer, for a reward model to read."""
        question = self.prompt.question
        messages = list(question.messages)
        prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        first, *rest = (
            {key: value for key, value in message.items() if key != REASONING}
            for message in self.messages or [{"role": "assistant", "content": self.text}]
        )
        return question.of([*messages, first | {"content": prefill + first["content"]}, *rest])
