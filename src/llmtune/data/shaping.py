"""What the chat stages all do to a row's chat before it is tokenized."""

import bisect
from collections.abc import Callable
from typing import Any

from llmtune.config.options import Config
from llmtune.data.layouts import Chat
from llmtune.data.messages import REASONING_FIELDS, Message, as_text
from llmtune.data.records import Record, texts_in
from llmtune.data.rendering import ChatRenderer
from llmtune.data.report import Report
from llmtune.data.template_support import TemplateSupport
from llmtune.data.tokens import any_of

_FLAGS = ("system_prompt", "source_prefix", "max_source_length", "max_target_length")


class Shaper:
    def __init__(self, renderer: ChatRenderer, config: Config) -> None:
        self.renderer, self._support = renderer, TemplateSupport(renderer)
        self._system, self._prefix = config.system_prompt, config.source_prefix
        self._most_source, self.most_target = config.max_source_length, config.max_target_length
        self.settings: dict[str, Any] = {name: getattr(config, name) for name in _FLAGS} | renderer.settings
        special = (
            token.content for token in renderer.tokenizer.added_tokens_decoder.values() if token.special
        )
        self._control = any_of(special)
        self._read_as = "text" if config.split_special_tokens else "that token; see --split_special_tokens"

    def shape(self, chat: Chat, record: Record, report: Report, is_prompt: bool = False) -> Chat | None:
        """None if nothing of its prompt fits. Of a mere prompt, the template may drop earlier reasoning."""
        chat = instructed(chat, self._system, self._prefix)
        messages = chat.messages
        self._support.check(Chat(list(map(_without_reasoning, messages)), chat.tools) if is_prompt else chat)
        if not self.renderer.is_plain and not all(
            messages[place]["content"].strip() for place in _places_of("user", messages)
        ):
            report.note("have an empty or missing question", record)
        said = [
            self.renderer.without_end_token(each) if each["role"] == "assistant" else each
            for each in messages
        ]
        text = "\n".join(texts_in([said, chat.tools]))
        as_text(text, "messages")  # a tool's arguments and schemas have not been looked at yet
        if found := self._control.search(text):
            report.note(
                f"have the control token {found[0]} in a message, which is read as {self._read_as}", record
            )
        return self._fit_source(chat, record, report, is_prompt) if self._most_source else chat

    def _fit_source(self, chat: Chat, record: Record, report: Report, is_prompt: bool) -> Chat | None:
        limit, messages = self._most_source or 0, chat.messages
        answers = [] if is_prompt else _places_of("assistant", messages)
        end = answers[-1] if answers else len(messages)

        def fits(candidate: list[Message]) -> bool:
            return len(self.renderer.ids(Chat(candidate, chat.tools), open_answer=True)) <= limit

        if not end or fits(messages[:end]):
            return chat
        if shorter := _shortened(messages[:end], fits):
            report.note_cut(f"had their prompt cut to --max_source_length {limit}", record)
            return Chat(shorter + messages[end:], chat.tools)
        report.note(f"were dropped: no question fits in --max_source_length {limit}", record)
        return None


def _shortened(prompt: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message] | None:
    """Drops the oldest exchanges, then the end of the last question. The template's own tokens stay."""
    if not (users := _places_of("user", prompt)):
        return None
    opening, (question, *rest) = prompt[: users[0]], prompt[users[-1] :]
    first = bisect.bisect_left(users, True, key=lambda user: fits(opening + prompt[user:]))
    if first < len(users):
        return opening + prompt[users[first] :]

    def cut_to(length: int) -> list[Message]:
        return [*opening, question | {"content": question["content"][:length]}, *rest]

    lengths = range(1, len(question["content"]) + 1)
    length = bisect.bisect_left(lengths, True, key=lambda length: not fits(cut_to(length)))
    return cut_to(length) if length else None


def instructed(chat: Chat, system_prompt: str | None, source_prefix: str | None) -> Chat:
    messages = list(chat.messages)
    if system_prompt and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    if source_prefix and (users := _places_of("user", messages)):
        messages[users[0]] = messages[users[0]] | {"content": source_prefix + messages[users[0]]["content"]}
    return Chat(messages, chat.tools)


def _without_reasoning(message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return kept | {"content": message["content"].rpartition("</think>")[2]}


def _places_of(role: str, messages: list[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if message["role"] == role]
