"""Recognises a record's layout from its fields, and reads it as a chat."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llmtune.data.formats.media import place_images
from llmtune.data.formats.messages import Message, is_message, read_messages, read_transcript
from llmtune.data.formats.parts import are_parts
from llmtune.data.formats.placeholders import refuse_placeholders
from llmtune.data.formats.schemas import read_tools
from llmtune.data.formats.tool_text import AS_TEXT, keep_tags, untag
from llmtune.data.formats.transcripts import read_text_chat, read_text_prompt
from llmtune.data.formats.values import as_list, as_text, as_text_or_json
from llmtune.data.readers.records import parse_field
from llmtune.errors import UsageError

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query")
CONTEXT_COLUMNS = ("input", "context")
COMPLETION_COLUMNS = ("output", "completion", "response", "answer")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
TOOL_COLUMNS = ("tools", "functions", "available_tools")
LABEL_COLUMNS = ("label", "kto_tag")  # of a thumbs-up or a thumbs-down
# These often mean something else, so they count only where a record has none of the standard names.
RARE_PROMPT_COLUMNS = ("input", "problem", "inputs")
RARE_COMPLETION_COLUMNS = ("solution", "targets", "target", "generated_solution")
REASONING_COLUMNS = (
    *("reasoning_content", "reasoning", "thinking", "thought"),
    *("cot", "complex_cot", "chain_of_thought", "reasoning_trace"),
)
# A reasoning model's answer, and its reasoning. The record's `solution` is then only the key to grade by.
_ATTEMPT_COLUMNS = {
    "deepseek_attempt": "deepseek_thinking_trajectory",  # s1K-1.1
    "attempt": "thinking_trajectories",  # s1K
    "deepseek_solution": "deepseek_reasoning",  # OpenThoughts
}
# Other data has these names too, so they count only where a record has no other completion.
_RARE_ATTEMPT_COLUMNS = {
    "model_answer": "model_reasoning",  # GeneralThought
    "content": "reasoning_content",  # DeepSeek's API
}
_SETTING = re.compile(r"[\w/-]*", re.ASCII)  # one word, such as Nemotron's "on" or an effort of "high"
_OF_A_RATER = re.compile(r"(.*_)?(score|rating|rater|grade|verdict|judge|judge?ment|label|kto_tag)")
# One object as JSON text is far more often a structured reply than a message.
_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*\{\s*["']|\{')(role|content|from|value)["']""")


class UnknownLayout(UsageError):
    """The record lacks a column. Whoever has the record adds its own columns between problem and remedy."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem} {remedy}")
        self.problem, self.remedy = problem, remedy


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the record's own, for the template
    completed: int | None = None  # only this many messages at the end are trained, if the rest is a prompt

    def of(self, messages: list[Message]) -> "Chat":
        return Chat(messages, self.tools, self.options, self.completed)


def read_chat(fields: Mapping[str, Any], is_reference: bool = False) -> tuple[Chat, list[str]]:
    """Returns the record's chat, and the columns that it was made of.

    Of a worked solution and a final answer, the first is trained, and the second `is_reference`.
    """
    chat, columns = read_tagged_chat(fields, is_reference)
    return finish_chat(chat, fields), columns


def read_context(fields: Mapping[str, Any]) -> tuple[Chat, list[str]] | None:
    """Reads the chat without a completion that has its own column. Returns None if there is no prompt."""
    found = read_tagged_context(fields)
    return found and (finish_chat(found[0], fields), found[1])


def finish_chat(chat: Chat, fields: Mapping[str, Any]) -> Chat:
    """Reads the tags and placeholders in a chat's text. A completion's depend on its prompt."""
    refuse_placeholders(chat.messages, fields)
    if fields.get("tools") is AS_TEXT:
        if any("tool_calls" in message for message in chat.messages):
            raise UsageError("the calls are not text, so the tools cannot be.")
        return chat.of(keep_tags(chat.messages))
    messages, tools = untag(chat.messages, chat.tools)
    if (completed := chat.completed) and completed > 1:  # a message of results may have become several
        completed = len(messages) - len(untag(chat.messages[:-completed], chat.tools)[0])
    return Chat(messages, tools, chat.options, completed)


def read_tagged_chat(fields: Mapping[str, Any], is_reference: bool = False) -> tuple[Chat, list[str]]:
    if not (found := read_tagged_context(fields)):
        raise UnknownLayout(
            "no known layout has this record's columns.",
            "Name them with --prompt_column and --response_column, and if need be --context_column, "
            "--history_column and --system_column. Plain text is for --stage pt, with --text_column, "
            "and pairs are for --stage rm, with --chosen_column and --rejected_column.",
        )
    chat, columns = found
    completion = _first_of(COMPLETION_COLUMNS, fields)
    is_list, is_complete = columns[0] in (*CHAT_COLUMNS, "text"), chat.messages[-1]["role"] == "assistant"
    if (is_list and is_complete) or (not completion and (is_list or is_complete)):
        return found
    completion, reasoning = _choose_completion(completion, fields, is_reference)
    if not completion:
        raise UnknownLayout(
            f"there is {columns[0]!r} but no completion.", "Name its column with --response_column."
        )
    turns = read_turns(fields[completion], completion, "assistant")
    if reasoning and len(turns) == 1 and turns[0].keys() <= {"role", "content", "tool_calls"}:
        if "</think>" not in turns[0]["content"]:
            turns[0]["reasoning_content"] = _reasoning_in(fields, reasoning)
        columns.append(reasoning)
    # As in trl, a prompt is never trained. Alpaca's history is, as in LLaMA-Factory.
    completed = None if is_list or "history" in columns else len(turns)
    return replace(chat, messages=chat.messages + turns, completed=completed), [*columns, completion]


def _choose_completion(
    standard: str | None, fields: Mapping[str, Any], is_reference: bool
) -> tuple[str | None, str | None]:
    """Returns the columns of the completion and of its reasoning."""
    rare = _first_of(RARE_COMPLETION_COLUMNS, fields)
    if is_reference and (key := standard or _first_of(("expected_answer",), fields) or rare):
        return key, None
    if not standard:
        for attempt, reasoning in (_ATTEMPT_COLUMNS | ({} if rare else _RARE_ATTEMPT_COLUMNS)).items():
            if attempt in fields and reasoning in fields:
                return attempt, reasoning if _reasoning_in(fields, reasoning) else None
    if standard == "answer" and _has_worked_solution(fields):
        standard = "solution"
    is_rated = any(map(_OF_A_RATER.fullmatch, fields))  # and so `reasoning` may explain the rating
    names = (name for name in REASONING_COLUMNS if name in fields and not (is_rated and name == "reasoning"))
    return standard or rare, next((name for name in names if _reasoning_in(fields, name)), None)


def _has_worked_solution(fields: Mapping[str, Any]) -> bool:
    """MATH and NuminaMath have a `problem`, its `solution`, and the short `answer` that this arrives at."""
    solution = fields.get("solution")
    return "problem" in fields and isinstance(solution, str) and len(solution) > len(str(fields["answer"]))


def describe_choices(fields: Mapping[str, Any], columns: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each of a chat's `columns` that might have been meant otherwise."""
    attempts = _ATTEMPT_COLUMNS | _RARE_ATTEMPT_COLUMNS
    for column in columns:
        rival = "answer" if column == "solution" else "solution" if column in attempts else None
        if rival and fields.get(rival, "") != "":
            yield f"train {column!r} and not {rival!r}; --response_column chooses"
        if column in (*REASONING_COLUMNS, *attempts.values()):
            yield f"have {column!r}, which is read as the model's reasoning; --response_column leaves it out"


def _reasoning_in(fields: Mapping[str, Any], column: str) -> str:
    value = fields.get(column)
    text = "\n\n".join(
        step for step in (value if isinstance(value, list) else [value]) if isinstance(step, str)
    )
    text = text.strip().removeprefix("<think>").removesuffix("</think>").strip()
    return "" if _SETTING.fullmatch(text) else text


def read_tagged_context(fields: Mapping[str, Any]) -> tuple[Chat, list[str]] | None:
    for layout in _LAYOUTS:
        if column := layout.find(fields):
            return layout.read(fields, column)
    return None


def complete_chat(messages: list[Message], fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """Adds the record's images, system message, tools and template options."""
    columns, tools, options = place_images(messages, fields), None, {}
    if name := _first_of(SYSTEM_COLUMNS, fields):
        columns.append(name)
        if system := as_text(fields[name], name):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"] != system:
                if name == "system":
                    raise UsageError("the field 'system' differs from the system message. Keep one of them.")
                columns.pop()  # and so it gets a warning
    if name := _first_of(TOOL_COLUMNS, fields):
        columns.append(name)
        tools = None if fields[name] is AS_TEXT else read_tools(fields[name]) or None
    if (name := "chat_template_kwargs") in fields:
        columns.append(name)
        options = parse_field(value or "{}", name) if isinstance(value := fields[name], str) else value
        if not isinstance(options, dict):
            raise UsageError(f"the field {name!r} must be an object, not {type(options).__name__}.")
    return Chat(messages, tools, options), columns


def _first_of(names: tuple[str, ...], fields: Mapping[str, Any]) -> str | None:
    """Picks the first present column, preferring a filled one: a table leaves unused cells empty."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] != ""), next(iter(present), None))


def _find_chat(fields: Mapping[str, Any]) -> str | None:
    """In a table that has both, an empty cell of messages leaves the record to its prompt."""
    column = _first_of(CHAT_COLUMNS, fields)
    return column if column and (fields[column] != "" or not _find_prompt(fields)) else None


def _find_prompt(fields: Mapping[str, Any]) -> str | None:
    return _first_of(PROMPT_COLUMNS, fields)


def _find_request(fields: Mapping[str, Any]) -> str | None:
    return "input" if isinstance(request := fields.get("input"), dict) and "messages" in request else None


def _find_rare_prompt(fields: Mapping[str, Any]) -> str | None:
    return next((name for name in RARE_PROMPT_COLUMNS if fields.get(name) not in (None, "")), None)


def _find_text_chat(fields: Mapping[str, Any]) -> str | None:
    return "text" if isinstance(text := fields.get("text"), str) and read_text_chat(text, "text") else None


def _read_text_chat(fields: Mapping[str, Any], column: str) -> tuple[Chat, list[str]]:
    chat, others = complete_chat(read_text_chat(fields[column], column) or [], fields)
    return chat, [column, *others]


def _read_messages(fields: Mapping[str, Any], column: str) -> tuple[Chat, list[str]]:
    chat, others = complete_chat(read_messages(fields[column], column), fields)
    return chat, [column, *others]


def _read_prompt(fields: Mapping[str, Any], column: str) -> tuple[Chat, list[str]]:
    messages, columns = read_turns(fields[column], column, "user"), [column]
    for context in (name for name in CONTEXT_COLUMNS if name in fields and name != column):
        columns.append(context)
        text = "" if fields[context] in ([], {}) else as_text_or_json(fields[context], context)
        parts = (messages[-1]["content"], text)
        messages[-1]["content"] = "\n".join(part for part in parts if part)
    if "history" in fields:
        columns.append("history")
        messages = _read_history(fields["history"]) + messages
    chat, others = complete_chat(messages, fields)
    return chat, columns + others


def _read_request(fields: Mapping[str, Any], column: str) -> tuple[Chat, list[str]]:
    request = fields[column]
    messages = read_messages(request["messages"], column)
    chat, others = complete_chat(messages, {**fields, "tools": request.get("tools") or []})
    return chat, [column, *(name for name in others if name != "tools")]


class _Layout(NamedTuple):
    find: Callable[[Mapping[str, Any]], str | None]  # the column that holds the prompt, if the record has it
    read: Callable[[Mapping[str, Any], str], tuple[Chat, list[str]]]


# A record is read in the first layout that finds its column.
_LAYOUTS = (
    _Layout(_find_chat, _read_messages),  # OpenAI's messages, and ShareGPT
    _Layout(_find_prompt, _read_prompt),  # Alpaca, and trl's prompts
    _Layout(_find_request, _read_request),  # OpenAI's preferences, whose `input` is a whole request
    _Layout(_find_rare_prompt, _read_prompt),
    _Layout(_find_text_chat, _read_text_chat),  # Guanaco
)


def read_turns(value: Any, column: str, role: str) -> list[Message]:
    """Reads a prompt or a completion, which may be text, a message, a list of messages, or other data."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):  # in a table's cell
        with suppress(UsageError):
            parsed = parse_field(value, column)
            items = parsed if isinstance(parsed, list) else [parsed]
            if all(map(is_message, items)):
                return read_messages(items, column)
    items = value if isinstance(value, list) else [value]
    if any(map(is_message, items)) or (role == "user" and not items):
        return read_messages(items, column)
    if are_parts(value):
        return read_messages([{"role": role, "content": items}], column)
    text = as_text_or_json(value, column)
    if role == "user" and (messages := read_text_prompt(text, column)):
        return messages
    may_be_transcript = role == "user" or column in ("chosen", "rejected")
    return (may_be_transcript and read_transcript(text, column)) or [{"role": role, "content": text}]


def _read_history(value: Any) -> list[Message]:
    items, messages = as_list(value, "history"), []
    if items and isinstance(items[0], dict):
        return read_messages(items, "history")
    for pair in items:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UsageError("the field 'history' must be a list of [prompt, completion] pairs.")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(text, "history")})
    return read_messages(messages, "history") if messages else []
