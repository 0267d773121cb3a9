"""Encodes chats as training sequences, with loss on each completion in the context that it is served in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llmtune.data.chat.preprocessing import THINKING_IS_OFF, ChatPreprocessor, is_written
from llmtune.data.chat.rendering import Turn
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.masking import completion_mask, read_masked
from llmtune.data.encoders.prompts import PromptWithReference, calls_in
from llmtune.data.examples import Example, TokenSequence, shared_length
from llmtune.data.formats.layouts import LABEL_COLUMNS, TOOL_COLUMNS, Chat, UnknownLayout, read_chat
from llmtune.data.formats.media import IMAGE_COLUMNS, without_marks
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError

# A template that drops earlier reasoning can make a later prompt shorter, but hardly by this much.
_HOPELESS_PROMPT = 8


@dataclass(frozen=True)
class Question(Example):
    """A question is a chat that also keeps its last prompt that fits, for evaluation to generate from."""

    is_divisible = True

    prompt: list[int]
    reference: str  # the record's own completion
    context: dict[str, Any] = field(compare=False)  # the other fields of a `PromptWithReference`

    def as_prompt(self) -> PromptWithReference:
        sequences = [replace(TokenSequence.unlabelled(self.prompt), context=self.sequences[0].context)]
        return PromptWithReference(self.index, sequences, reference=self.reference, **self.context)


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    preprocessor: ChatPreprocessor
    cutoff_len: int
    train_on_prompt: bool = False
    mask_history: bool = False
    keeps_question: bool = False
    asks_for_calls: bool = False  # the question is the last one that a tool call answers, if any is

    def encode(self, index: int, record: Record, report: Report) -> Example | None:
        try:
            read, columns = read_chat(record.fields)
        except UnknownLayout:
            if not (
                masked := read_masked(record.fields, self.preprocessor.renderer.tokenizer, self.cutoff_len)
            ):
                raise
            report.note_columns(masked[1], record)
            return Example(index, fitted) if (fitted := self._fit([masked[0]], record, report)) else None
        report.note_columns([*columns, *_verdict_columns(record.fields)], record)
        completion = (
            None if columns[-1] in (*IMAGE_COLUMNS, *TOOL_COLUMNS) else record.fields.get(columns[-1])
        )
        if isinstance(completion, list) and completion and isinstance(completion[0], str):
            report.note(
                "have a list as their completion, which is trained as JSON; a ranking is for rm or dpo",
                record,
            )
        if not (chat := self.preprocessor.preprocess(read, record, report)):
            return None
        completions = _completions(chat, record, report)
        completions = completions[-1:] if self.mask_history else completions
        if self.train_on_prompt:  # which would otherwise train the marked ones, as parts of a prompt
            marked = (
                position
                for position, message in enumerate(chat.messages[: completions[-1]])
                if message.get("weight") == 0
            )
            completions = sorted({*completions, *marked} - {0})
        elif any(message.get("weight") for message in chat.messages):
            report.note(
                "mark a message to be trained that is not the assistant's; see --train_on_prompt", record
            )
        turns = self.turns(chat, completions, record, report)
        sequences = self._fit(join_turns(turns, self.cutoff_len, self.train_on_prompt), record, report)
        if not sequences:
            return None
        fitting = {
            position: turn.prompt
            for position, turn in zip(completions, turns, strict=False)
            if len(turn.prompt) < self.cutoff_len
        }
        if not (self.keeps_question and fitting):
            return Example(index, sequences)
        calling = [position for position in fitting if "tool_calls" in chat.messages[position]]
        position = max(calling if self.asks_for_calls and calling else fitting)
        context = {
            "messages": chat.messages[:position],
            "uninstructed": self.preprocessor.uninstructed(chat.of(chat.messages[:position]), read).messages,
            "tools": chat.tools,
            "is_text": not isinstance(record.fields[columns[0]], list | dict),
            "columns": record.original,
            "reference_calls": calls_in(chat.messages[position]),
        }
        return Question(
            index, sequences, fitting[position], self.preprocessor.renderer.reference(chat, position), context
        )

    def turns(self, chat: Chat, completions: list[int], record: Record, report: Report) -> list[Turn]:
        """Renders the completions, as far as they can be trained within the cutoff."""
        renderer, most, turns, start = self.preprocessor.renderer, self.preprocessor.most_target, [], 0
        for index in completions:
            turn = renderer.turn(chat, index, self.cutoff_len)
            new = [
                without_marks(earlier)
                for earlier in chat.messages[start:index]
                if earlier["role"] != "assistant"
            ]
            message = chat.messages[index]
            if turn.drops_reasoning:
                report.note(THINKING_IS_OFF, record)
                message = renderer.reasoning.removed(message)
            if turn.has_empty_block:
                report.note(
                    "have no reasoning for the block that the prompt opens, so the model learns to close it "
                    "at once; the completion is still trained",
                    record,
                )
            new.append(renderer.without_end_token(message))
            if not all(is_written(written["content"], turn.text) for written in new):
                report.note("have text that the chat template changes or leaves out", record)
            is_past_cutoff = len(turn.prompt) >= self.cutoff_len
            if is_past_cutoff:  # its completion may be clipped away, with the parts that are marked
                message = {key: value for key, value in message.items() if key != "untrained"}
            if mask := completion_mask(renderer.tokenizer, turn.completion, message):
                turn = replace(turn, loss_mask=mask)
            if most and len(turn.completion) > most:
                self.preprocessor.note_cut(
                    f"were cut at --max_target_length {most}; a cut completion has no end token",
                    record,
                    report,
                )
                turn = replace(
                    turn, completion=turn.completion[:most], trailer=[], loss_mask=mask and mask[:most]
                )
            turns.append(turn)
            start = index + 1
            if is_past_cutoff and not self._may_shrink(chat, turn.prompt, index, completions[-1]):
                break
        return turns

    def _may_shrink(self, chat: Chat, prompt: list[int], index: int, last: int) -> bool:
        """Tells whether a later prompt may fit, although that of message `index` does not."""

        def prompt_of(end: int, limit: int) -> list[int]:
            return self.preprocessor.renderer.ids(chat.of(chat.messages[:end]), True, limit)

        cutoff, hopeless = self.cutoff_len, _HOPELESS_PROMPT * self.cutoff_len
        is_rewritten = index < last and prompt_of(last, cutoff)[:cutoff] != prompt[:cutoff]
        return is_rewritten and len(prompt_of(index, hopeless)) <= hopeless

    def _fit(self, sequences: list[TokenSequence], record: Record, report: Report) -> list[TokenSequence]:
        """Cuts sequences at the end, so a completion keeps its context and a cut one has no end token."""
        limit, fitted = self.cutoff_len, []
        for sequence in sequences:
            if len(sequence.ids) <= limit:
                fitted.append(sequence)
            elif any((start := sequence.cut(limit)).loss_mask):
                fitted.append(start.cut(len(start.ids) - start.loss_mask[::-1].index(True)))
        if not fitted:
            report.note(f"were dropped: the prompt alone fills --cutoff_len {limit}", record)
        elif any(any(sequence.loss_mask[limit:]) for sequence in sequences):
            self.preprocessor.note_cut(
                f"were cut at --cutoff_len {limit}; a cut completion has no end token", record, report
            )
        return fitted


def join_turns(turns: list[Turn], cutoff_len: int, train_on_prompt: bool = False) -> list[TokenSequence]:
    """Joins turns into one sequence, and starts another wherever the template rewrote an earlier turn.

    A change past the cutoff starts none, because it is cut off.
    """
    sequences = []
    ids: list[int] = []
    loss_mask: list[bool] = []
    trailer: list[int] = []
    for turn in turns:
        shared = shared_length(ids, turn.prompt)
        if shared < min(len(ids), cutoff_len):
            sequences.append(TokenSequence(ids + trailer, loss_mask + [train_on_prompt] * len(trailer)))
            loss_mask = [False] * shared  # the sequence before has trained these
        loss_mask[shared:] = [train_on_prompt] * (len(turn.prompt) - shared)
        loss_mask += turn.loss_mask or [True] * len(turn.completion)
        loss_mask[0] = False
        ids, trailer = turn.prompt + turn.completion, turn.trailer
    sequences.append(TokenSequence(ids + trailer, loss_mask + [train_on_prompt] * len(trailer)))
    return [sequence.without_loss_on_images() for sequence in sequences] if train_on_prompt else sequences


def _verdict_columns(fields: Mapping[str, Any]) -> list[str]:
    """Refuses a thumbs-down completion. Returns the columns that hold a thumbs-up."""
    verdicts = {name: str(fields.get(name)).lower() for name in LABEL_COLUMNS}
    if bad := [name for name, verdict in verdicts.items() if verdict == "false"]:
        raise UsageError(
            f"{bad[0]!r} is false, which marks a bad completion, and sft would teach the model to give it. "
            "Such data is for KTO, with --stage kto. For sft, filter out these records."
        )
    return [name for name, verdict in verdicts.items() if verdict == "true"]


def _completions(chat: Chat, record: Record, report: Report) -> list[int]:
    """Returns the indices of the messages to train on."""
    messages = chat.messages
    spoken = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    first = max(len(messages) - (chat.completed or len(messages)), 1)
    completions = [index for index in spoken if index >= first and messages[index].get("weight", 1)]
    if not completions and any(messages[index].get("weight") == 0 for index in spoken):
        raise UsageError("every completion is marked as not trained, so there is nothing to train on.")
    if not completions:
        raise UsageError("no assistant message follows a prompt, so there is nothing to train on.")
    if spoken[0] == 0 and not chat.completed:
        report.note("open with an assistant message, which has no prompt and is not trained", record)
    if spoken[-1] < len(messages) - 1:
        report.note("end with messages that nothing answers, which are left out", record)
    if any(
        not messages[index]["content"].strip() and "tool_calls" not in messages[index]
        for index in completions
    ):
        report.note("have an empty completion, which teaches the model to say nothing", record)
    return completions
