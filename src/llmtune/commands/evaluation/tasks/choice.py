"""Runs few-shot multiple choice, in which the answer is the letter that the model finds likeliest."""

import itertools
import logging
from collections.abc import Iterator

from llmtune.commands.evaluation.tasks.continuations import Candidates, continuation_logprobs
from llmtune.commands.evaluation.tasks.exams import LETTERS, ExamQuestion, ExamReader, Subject
from llmtune.commands.evaluation.tasks.task import Task
from llmtune.commands.inference.model import Model
from llmtune.core import console
from llmtune.core.config.command_options import Request
from llmtune.data.chat.preprocessing import TemplateSupport, instructed
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.samples import COMPLETION, QUESTION
from llmtune.data.chat.tokenizing import encode
from llmtune.data.formats.layouts import Chat
from llmtune.errors import UsageError
from llmtune.rewards.items import Case, Item

logger = logging.getLogger(__name__)

_SHOTS = 5


class ChoiceTask(Task):
    """A subject's questions share their solved examples, which a packed micro-batch computes once."""

    def __init__(self, request: Request, model: Model) -> None:
        model.require_language_model(f"--task {request.task[0]}")
        self._model, self._longest, self._shortened = model, model.longest, 0
        shots = _SHOTS if request.n_shot is None else request.n_shot
        self._chat_form = _ChatForm(model.use_template().renderer) if request.apply_chat_template else None
        reader = ExamReader(request, shots)
        self._subjects, self.files = reader.read(), reader.files
        self._encoded = [
            [self._fit(subject, question) for question in subject.questions] for subject in self._subjects
        ]
        count = sum(map(len, self._encoded))
        if self._shortened:
            logger.warning(
                "%d of %d questions get fewer solved examples, to fit in %d tokens.",
                self._shortened,
                count,
                self._longest,
            )
        form = "a chat" if self._chat_form else "plain text"
        model.summary["data"] = (
            f"{count:,} questions in {len(self._subjects)} subjects; {shots}-shot, as {form}"
        )

    def run(self) -> Iterator[Item]:
        model = self._model.load().model
        for subject, encoded in console.counting(
            zip(self._subjects, self._encoded, strict=True), len(self._subjects)
        ):
            scored = continuation_logprobs(model, encoded, self._model.budget)
            for number, (question, logprobs) in enumerate(zip(subject.questions, scored, strict=True)):
                choice = LETTERS[logprobs.index(max(logprobs))]
                details = {"choice": choice, "answer": question.answer, "logprobs": logprobs}
                yield Item(
                    f"{subject.name} {number}",
                    {"accuracy": choice == question.answer},
                    details,
                    ("", subject.name),
                    Case(
                        question.text,
                        question.answer,
                        choice,
                        logprobs[LETTERS.index(question.answer)],
                        None if choice == question.answer else "Another letter is likelier.",
                    ),
                )

    def _fit(self, subject: Subject, question: ExamQuestion) -> Candidates:
        for shots in range(len(subject.solved), -1, -1):
            context, choices = self._encode(subject.heading, subject.solved[:shots], question)
            if len(context) + max(map(len, choices)) - 1 <= self._longest:
                self._shortened += shots < len(subject.solved)
                return context, choices
        raise UsageError(
            f"Question {subject.questions.index(question) + 1} of {subject.name} alone has over "
            f"{self._longest} tokens. Raise --cutoff_len, or use --rope_scaling."
        )

    def _encode(self, heading: str, solved: list[ExamQuestion], question: ExamQuestion) -> Candidates:
        tokenizer = self._model.source.tokenizer
        if self._chat_form:
            return self._chat_form.encode(heading, solved, question)
        text = "\n\n".join([heading, *(f"{shot.text} {shot.answer}" for shot in solved), question.text])
        cue = text[text.rindex("\n") :]  # a letter's tokens depend on what comes just before it
        choices = [encode(tokenizer, f"{cue} {letter}")[len(encode(tokenizer, cue)) :] for letter in LETTERS]
        return tokenizer.encode(text, verbose=False), choices


class _ChatForm:
    """Puts the solved examples as earlier exchanges. The heading is a system message, if one is allowed."""

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        # The template decides a letter's tokens: it may put a space first.
        answered = (Chat([QUESTION, COMPLETION | {"content": letter}]) for letter in LETTERS)
        self._letters = [renderer.turn(chat, 1).completion[:-1] for chat in answered]
        try:
            TemplateSupport(renderer).check(Chat([QUESTION | {"role": "system"}, QUESTION]))
            self._has_system = True
        except UsageError:
            self._has_system = False

    def encode(self, heading: str, solved: list[ExamQuestion], question: ExamQuestion) -> Candidates:
        texts = [*(text for shot in solved for text in (shot.text, shot.answer)), question.text]
        roles = itertools.cycle(("user", "assistant"))
        chat = Chat([{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)])
        heading += "\n\n"
        headed = instructed(chat, heading, None) if self._has_system else instructed(chat, None, heading)
        return self._renderer.ids(headed, add_generation_prompt=True), self._letters
