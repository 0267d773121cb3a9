"""Recognises a row's layout from its fields, and reads it as a chat."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmtune.data.messages import Message, as_list, as_text, read_messages
from llmtune.errors import UsageError

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query")
CONTEXT_COLUMNS = ("input", "context")
ANSWER_COLUMNS = ("output", "completion", "response", "answer")
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def read_chat(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """The row's chat, and the columns that it was made of."""
    if not (found := read_context(fields)):
        raise UsageError(
            f"no known layout has the columns {', '.join(fields) or '(none)'}. A row needs messages, "
            "conversations, instruction and output, or prompt and completion. For plain text use --stage pt."
        )
    chat, columns = found
    if columns[0] in CHAT_COLUMNS:
        return found
    if not (answer := _first_of(ANSWER_COLUMNS, fields)):
        raise UsageError(f"there is {columns[0]!r} but no answer in one of: {', '.join(ANSWER_COLUMNS)}.")
    return Chat(chat.messages + read_turns(fields[answer], answer, "assistant"), chat.tools), [
        *columns,
        answer,
    ]


def read_context(fields: Mapping[str, Any]) -> tuple[Chat, list[str]] | None:
    """As `read_chat`, but without any answer that has a column of its own. None if there is no prompt."""
    if whole := _first_of(CHAT_COLUMNS, fields):
        messages, columns = read_messages(fields[whole], whole), [whole]
    elif prompt := _first_of(PROMPT_COLUMNS, fields):
        messages, columns = _read_prompt(fields, prompt)
    elif fields.get("input"):
        messages, columns = read_turns(fields["input"], "input", "user"), ["input"]
    else:
        return None
    chat, used = complete_chat(messages, fields)
    return chat, columns + used


def complete_chat(messages: list[Message], fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """Adds the row's system message and tools."""
    if media := [name for name in MEDIA_COLUMNS if fields.get(name)]:
        raise UsageError(f"the field {media[0]!r} holds media, and llmtune trains on text only.")
    columns = []
    if "system" in fields:
        columns.append("system")
        if system := as_text(fields["system"], "system"):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"] != system:
                raise UsageError("the field 'system' differs from the system message. Keep one of them.")
    if "tools" in fields:
        columns.append("tools")
    return Chat(messages, _read_tools(fields.get("tools", [])) or None), columns


def _first_of(names: tuple[str, ...], fields: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in fields), None)


def _read_prompt(fields: Mapping[str, Any], column: str) -> tuple[list[Message], list[str]]:
    messages, columns = read_turns(fields[column], column, "user"), [column]
    if context := _first_of(CONTEXT_COLUMNS, fields):
        columns.append(context)
        parts = (messages[-1]["content"], as_text(fields[context], context))
        messages[-1]["content"] = "\n".join(part for part in parts if part)
    if "history" in fields:
        columns.append("history")
        messages = _read_history(fields["history"]) + messages
    return messages, columns


def read_turns(value: Any, column: str, role: str) -> list[Message]:
    """A prompt or an answer is text, a message, or a list of messages."""
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], column)
    return [{"role": role, "content": as_text(value, column)}]


def _read_history(value: Any) -> list[Message]:
    messages = []
    for pair in as_list(value, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UsageError("the field 'history' must be a list of [prompt, answer] pairs.")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(text, "history")})
    return messages


def _read_tools(value: Any) -> list[dict[str, Any]]:
    tools = as_list(value, "tools")
    for tool in tools:
        if not isinstance(tool, dict):
            raise UsageError(
                f"the field 'tools' must hold JSON schemas, not {json.dumps(tool, default=str)}."
            )
    # ShareGPT lists bare functions; a server's clients wrap each one.
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
