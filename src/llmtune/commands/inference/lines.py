"""Turns a prompt's completions into the lines of `predict`: all of them, or those to train on."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from llmtune.commands.output_file import Line
from llmtune.core.config.command_options import Request
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.encoder import encode_all
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.formats.layouts import LABEL_COLUMNS, SYSTEM_COLUMNS, TOOL_COLUMNS
from llmtune.data.formats.media import IMAGE_COLUMNS
from llmtune.data.formats.messages import Message
from llmtune.data.formats.unknown import SET_ASIDE
from llmtune.data.readers.records import make_record, plain_name
from llmtune.data.report import Report
from llmtune.generation.completion import Completion
from llmtune.result import PREDICTION_KEYS, Reply

_LOSS_MARKS = ("weight", "untrained", "prefix")
# Training would read these columns into the new chat.
_READ_WITH_A_CHAT = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, *IMAGE_COLUMNS, "chat_template_kwargs", "margin")
_CUT = "were cut off by --max_new_tokens, --cutoff_len or the model's limit"


class _Candidate(NamedTuple):
    message: Message
    score: float | None


class LineMaker:
    """A key of `counts` is prompts or completions, and then what became of them."""

    def __init__(self, request: Request, preprocessor: ChatPreprocessor, longest: int) -> None:
        self._keep, self._min_reward = request.keep, request.min_reward
        self._reader = ResponseReader(preprocessor.renderer)
        self._encoder = ChatEncoder(preprocessor, longest)
        self._template_options = preprocessor.config.chat_template_kwargs

    def lines(self, group: Sequence[Completion], counts: Counter[str]) -> list[Line]:
        prompt = group[0].prompt
        counts.update(prompts=1, completions=len(group))
        if not self._keep:
            counts[f"completions {_CUT}"] += sum(not completion.stopped for completion in group)
            return [_as_prediction(completion) for completion in group]
        if not (ranked := self._ranked(group, counts)):
            counts["prompts were dropped: none of their completions can be trained on"] += 1
            return []
        passing = ranked
        if self._min_reward is not None:
            passing = [candidate for candidate in ranked if (candidate.score or 0) >= self._min_reward]
            counts["completions are below --min_reward"] += len(ranked) - len(passing)
        if not passing:
            counts["prompts were dropped: their best completion is below --min_reward"] += 1
            return []
        best, worst = ranked[0], ranked[-1]
        if self._keep == "pairs":
            if best.score == worst.score or best.message == worst.message:
                counts["prompts were dropped: no finished completion is better than another"] += 1
                return []
            sides = {"chosen": _chat(prompt, best.message), "rejected": _chat(prompt, worst.message)}
            return [self._line(prompt, sides | {"chosen_score": best.score, "rejected_score": worst.score})]
        if self._keep == "best":
            passing = [best]
            if self._min_reward is None and best.score == worst.score:
                counts[
                    "prompts were kept, though no completion is better than another; see --min_reward"
                ] += 1
        distinct = {repr(candidate.message): candidate for candidate in passing}
        counts["completions were left out: they repeat another"] += len(passing) - len(distinct)
        return [
            self._line(prompt, {"messages": _chat(prompt, message, masks_history=True), "score": score})
            for message, score in distinct.values()
        ]

    def _ranked(self, group: Sequence[Completion], counts: Counter[str]) -> list[_Candidate]:
        """Returns the completions that can be trained on, with the best first."""
        candidates = []
        for completion in group:
            if not completion.stopped:  # training would add an end token that the model never chose
                counts[f"completions were left out: they {_CUT}"] += 1
            elif (message := self._message(completion)) and self._is_trainable(completion.prompt, message):
                candidates.append(_Candidate(message, completion.metrics.get("reward")))
            else:
                counts["completions were left out: they are empty or malformed"] += 1
        return sorted(candidates, key=lambda candidate: -(candidate.score or 0))

    def _message(self, completion: Completion) -> Message | None:
        """Returns None if a tool call is malformed."""
        prompt = completion.prompt
        prefill = prompt.messages[-1] if prompt.messages[-1]["role"] == "assistant" else {}
        reply: Reply | None = Reply(completion.text, reasoning=completion.reasoning)
        if completion.tool_calls is not None:
            reply = self._reader.try_reading(prompt.ids, completion.ids, prompt.tools)
        if reply is None:
            return None
        if not reply.tool_calls and (prefill or completion.has_own_tags):  # whose tags are mere text
            reply = Reply(completion.raw_text or "")
        return prefill | reply.message | {"content": prefill.get("content", "") + reply}

    def _is_trainable(self, prompt: Prompt, message: Message) -> bool:
        """One line that training refuses would stop a run on the whole file."""
        if not (message["content"].strip() or "tool_calls" in message):
            return False
        fields = {"messages": _chat(prompt, message, masks_history=True), **self._chat_settings(prompt)}
        report = Report(name="chat", skips_bad_records=True)
        return any(encode_all(self._encoder, [make_record(report.name, fields)], report))

    def _chat_settings(self, prompt: Prompt) -> Line:
        options = self._template_options | (prompt.options or {})
        settings = {"tools": prompt.tools, "chat_template_kwargs": options}
        return {name: value for name, value in settings.items() if value}

    def _line(self, prompt: Prompt, fields: Line) -> Line:
        settings, first = self._chat_settings(prompt), prompt.messages[0]
        system = first["content"] if first["role"] == "system" else ""
        agreeing = dict.fromkeys(SYSTEM_COLUMNS, system) | settings
        clashing = {*fields, *(name for name in _READ_WITH_A_CHAT if not _agrees(prompt, name, agreeing))}
        if any(_is_verdict(name, value) for name, value in prompt.columns.items()):
            clashing.update(LABEL_COLUMNS)
        return _with_columns(prompt, settings | fields, clashing)


def _agrees(prompt: Prompt, name: str, expected: Mapping[str, Any]) -> bool:
    return name in expected and prompt.columns.get(name) == expected[name]


def _is_verdict(name: str, value: Any) -> bool:
    """Such a column would be read as a thumbs-up or a thumbs-down on the new completion."""
    return plain_name(name) in LABEL_COLUMNS and str(value).lower() in ("true", "false")


def _chat(prompt: Prompt, completion: Message, masks_history: bool = False) -> list[Message]:
    """Returns the chat as the model read it. No reward has scored the earlier completions in it."""
    history = prompt.messages[:-1] if prompt.messages[-1]["role"] == "assistant" else prompt.messages
    messages = [
        {key: value for key, value in message.items() if key not in _LOSS_MARKS}
        for message in (*history, completion)
    ]
    for message in messages[:-1]:
        if masks_history and message["role"] == "assistant":
            message["weight"] = 0
    return messages


def _as_prediction(completion: Completion) -> Line:
    calls = completion.tool_calls
    fields = {
        "prediction": completion.text,
        "stopped": completion.stopped,
        "tool_calls": None if calls is None else [asdict(call) for call in calls],
        "score": completion.metrics.get("reward"),
        "reasoning": completion.reasoning,
    }
    return _with_columns(completion.prompt, fields)


def _with_columns(prompt: Prompt, fields: Line, clashing: Collection[str] = ()) -> Line:
    """Adds the record's own columns. One whose name has another meaning here becomes `original_NAME`."""
    line: Line = {"row": prompt.index}
    taken = {*clashing, *PREDICTION_KEYS}
    in_use = {*taken, *map(plain_name, prompt.columns)}
    for name, value in prompt.columns.items():
        key = name
        if plain_name(name) in taken:
            while plain_name(key) in in_use:
                key = f"{SET_ASIDE}{key}"
            in_use.add(plain_name(key))
        line[key] = value
    return line | {name: value for name, value in fields.items() if value is not None}
