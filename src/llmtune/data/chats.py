"""Chats as training sequences, with loss on each answer in the context that it is served in."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from llmtune.data.files import Record
from llmtune.data.layouts import Chat, read_chat
from llmtune.data.rendering import ChatRenderer, Turn
from llmtune.data.report import Report
from llmtune.data.sequences import Encoder, Example, TokenSequence, blaming, shared_length
from llmtune.data.template_support import TemplateSupport
from llmtune.errors import UsageError


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    renderer: ChatRenderer
    cutoff_len: int
    train_on_prompt: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "cutoff_len": self.cutoff_len,
            "train_on_prompt": self.train_on_prompt,
            **self.renderer.settings,
        }

    def encode(self, records: Iterable[Record], report: Report) -> Iterator[Example]:
        support = TemplateSupport(self.renderer)
        for row, record in enumerate(records):
            with blaming(record):
                chat, columns = read_chat(record.fields)
                support.check(chat)
                turns = [self.renderer.turn(chat, index) for index in _answers(chat, record, report)]
            report.note_columns(columns, record)
            if sequences := self._fit(join_turns(turns, self.train_on_prompt), record, report):
                yield Example(row, sequences)

    def _fit(self, sequences: list[TokenSequence], record: Record, report: Report) -> list[TokenSequence]:
        """Keeps each start, so that no answer loses its context and a cut one gets no end token."""
        limit, kept = self.cutoff_len, []
        for sequence in sequences:
            if len(sequence.ids) <= limit:
                kept.append(sequence)
            elif any(sequence.trained[:limit]):
                untrained_tail = sequence.trained[:limit][::-1].index(True)
                kept.append(sequence.cut(limit - untrained_tail))
        if not kept:
            report.note(f"were dropped: the prompt alone fills --cutoff_len {limit}", record)
        elif any(any(sequence.trained[limit:]) for sequence in sequences):
            report.note(f"were cut at --cutoff_len {limit}; a cut answer has no end token", record)
        return kept


def join_turns(turns: list[Turn], train_on_prompt: bool) -> list[TokenSequence]:
    """One sequence while each prompt continues the last answer; a new one where the template rewrote it."""
    sequences = []
    ids: list[int] = []
    trained: list[bool] = []
    trailer: list[int] = []
    for turn in turns:
        shared = shared_length(ids, turn.prompt)
        if shared < len(ids):
            sequences.append(TokenSequence(ids + trailer, trained + [train_on_prompt] * len(trailer)))
            trained = [False] * shared  # the sequence before has trained these
        trained += [train_on_prompt] * (len(turn.prompt) - shared) + [True] * len(turn.answer)
        trained[0] = False
        ids, trailer = turn.prompt + turn.answer, turn.trailer
    return [*sequences, TokenSequence(ids + trailer, trained + [train_on_prompt] * len(trailer))]


def _answers(chat: Chat, record: Record, report: Report) -> list[int]:
    """The indices of the messages to train."""
    messages = chat.messages
    spoken = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    answers = [index for index in spoken if index > 0 and messages[index].get("weight", 1)]
    if not answers:
        raise UsageError("no assistant message follows a prompt, so there is nothing to train on.")
    if spoken[0] == 0:
        report.note("open with an assistant message, which has no prompt and is not trained", record)
    if spoken[-1] < len(messages) - 1:
        report.note("end with messages that nothing answers, which are left out", record)
    if any(
        not messages[index]["content"].strip() and "tool_calls" not in messages[index] for index in answers
    ):
        report.note("have an empty answer, which teaches the model to say nothing", record)
    return answers
