"""Puts a student's completions behind a teacher's own prompts, for a teacher that has another format.

The completions keep the student's tokens, so that the two models predict the same targets in the same order.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.chat.reasoning import REASONING
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.samples import COMPLETION, MARK, QUESTION
from llmtune.data.chat.tokenizing import encode_continuation
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.prompts import Prompt, PromptEncoder
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.formats.layouts import Chat, UnknownLayout, read_chat
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError


@dataclass(frozen=True)
class Reformatted(Example):
    """It also has the teacher's sequences, as ids and a loss mask. One of its own may have become several."""

    is_divisible = True

    teacher_sequences: list[list[Any]]

    @classmethod
    def of(cls, example: Example, for_teacher: list[TokenSequence]) -> Self:
        rows: list[list[Any]] = [[sequence.ids, sequence.loss_mask] for sequence in for_teacher]
        return cls(example.index, example.sequences, rows)

    def for_teacher(self) -> list[TokenSequence]:
        return [TokenSequence(*row) for row in self.teacher_sequences]


@dataclass(frozen=True)
class TeacherEncoder(Encoder):
    student: ChatEncoder | PromptEncoder
    teacher: ChatPreprocessor
    limit: int | None  # of the teacher's tokens

    @property
    def by_line(self) -> bool:  # type: ignore[override]
        return self.student.by_line

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**super().settings, "template": self.teacher.renderer.template}

    def encode(self, index: int, record: Record, report: Report) -> Example | None:
        if not (example := self.student.encode(index, record, report)):
            return None
        if isinstance(example, Prompt):
            chat = self._for_teacher(example.question, record, report, is_prompt=True)
            sequences = [TokenSequence.unlabelled(self._prompt(chat))]
        else:
            sequences = list(self._sequences(example, record, report))
        if self.limit and any(len(sequence.ids) > self.limit for sequence in sequences):
            report.note(f"were dropped: in the teacher's format they have over {self.limit} tokens", record)
            return None
        return Reformatted.of(example, sequences)

    def _for_teacher(self, question: Chat, record: Record, report: Report, is_prompt: bool = False) -> Chat:
        try:
            chat = self.teacher.preprocess(question, record, report.blank(), is_prompt)
        except UsageError as error:
            raise UsageError(f"for the teacher, {error}") from None
        assert chat is not None  # a teacher has no --max_source_length
        return chat

    def _sequences(self, example: Example, record: Record, report: Report) -> Iterator[TokenSequence]:
        """Joins the teacher's turns as far as its template leaves the earlier ones as they were."""
        try:
            original, _ = read_chat(record.fields)
        except UnknownLayout:  # the record is in tokens or in pieces of text, and no template applies
            yield from example.sequences
            return
        preprocessor, end_id = self.student.preprocessor, self.teacher.renderer.end_id
        chat = preprocessor.preprocess(original, record, report.blank())
        assert chat is not None  # as it was for the student
        teacher_chat = self._for_teacher(preprocessor.uninstructed(chat, original), record, report)
        offset = len(teacher_chat.messages) - len(chat.messages)  # only one may have a system prompt
        completions = _completions(chat, preprocessor.renderer, example)
        for _, group in itertools.groupby(completions, key=lambda completion: completion.sequence):
            ids: list[int] = []
            loss_mask: list[bool] = []
            for completion in group:
                prompt = self._prompt(
                    teacher_chat.of(teacher_chat.messages[: completion.message + offset]),
                    preprocessor.renderer.reasoning.has_reasoning(chat.messages[completion.message]),
                )
                if prompt[: len(ids)] != ids:
                    yield TokenSequence(ids, loss_mask)
                    loss_mask = []
                loss_mask += [False] * (len(prompt) - len(loss_mask)) + completion.loss_mask
                ids = prompt + completion.ids
                if ids[-1] == preprocessor.renderer.end_id:
                    ids[-1] = end_id
            yield TokenSequence(ids, loss_mask)

    def _prompt(self, chat: Chat, has_reasoning: bool = False) -> list[int]:
        """Leads the teacher to where the student's completion begins.

        It adds an opening that only the teacher would write, such as an empty block of reasoning, and takes
        off one that the student writes itself.
        """
        teacher, prompt = self.teacher.renderer, self.teacher.renderer.prompt(chat)
        opening = _opening(teacher, chat, has_reasoning)
        students = _opening(self.student.preprocessor.renderer, chat, has_reasoning)
        if chat.messages[-1]["role"] == "assistant":
            return prompt
        if opening.endswith(students) and (extra := opening.removesuffix(students)).strip():
            return prompt + encode_continuation(teacher.tokenizer, extra)
        tag = teacher.reasoning.opening.strip()
        if students.lstrip().startswith(tag) and teacher.reasoning.opens(text := teacher.text(chat, True)):
            return prompt[: -len(encode_continuation(teacher.tokenizer, text[text.rindex(tag) :]))]
        return prompt


class _Completion(NamedTuple):
    sequence: int  # the index of the student's sequence that trains it
    message: int  # its index in the chat
    ids: list[int]
    loss_mask: list[bool]


def _completions(chat: Chat, renderer: ChatRenderer, example: Example) -> Iterator[_Completion]:
    """Finds the chat's completions in the example, as far as they were not cut off."""
    remaining, longest = example.targets, max(len(sequence.ids) for sequence in example.sequences)
    for index, message in enumerate(chat.messages):
        if not (remaining and index and message["role"] == "assistant"):
            continue
        turn = renderer.turn(chat, index, longest)
        ids = turn.prompt + turn.completion
        span = slice(len(turn.prompt), len(ids))
        for number, sequence in enumerate(example.sequences):
            if (
                any(loss_mask := sequence.loss_mask[span])
                and sequence.ids[: len(ids)] == ids[: len(sequence.ids)]
            ):
                remaining -= sum(loss_mask)
                yield _Completion(number, index, sequence.ids[span], loss_mask)
    if remaining:
        raise UsageError(
            "its completions cannot be told apart, and so cannot be put into the teacher's format."
        )


def _opening(renderer: ChatRenderer, chat: Chat, has_reasoning: bool) -> str:
    """Returns what the template has a model write before its reasoning, or else before its answer."""
    message = COMPLETION | {REASONING: MARK} if has_reasoning else COMPLETION
    completion = renderer.turn(Chat([QUESTION, message], None, chat.options), 1).completion
    return renderer.tokenizer.decode(completion).partition(MARK)[0]
