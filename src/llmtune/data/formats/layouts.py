"""Recognises a record's layout from its fields, and reads it as a chat."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmtune.data.formats.messages import Message, as_list, as_text, read_messages, read_transcript
from llmtune.errors import UsageError

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query")
CONTEXT_COLUMNS = ("input", "context")
COMPLETION_COLUMNS = ("output", "completion", "response", "answer")
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos", "image_url", "image_path")
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def read_chat(fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """Returns the record's chat, and the columns that it was made of."""
    if not (found := read_context(fields)):
        raise UsageError(
            f"no known layout has the columns {', '.join(fields) or '(none)'}.\n"
            "Name them with --prompt_column and --response_column, and if need be --context_column, "
            "--history_column and --system_column. Plain text is for --stage pt, with --text_column, "
            "and pairs are for --stage rm, with --chosen_column and --rejected_column."
        )
    chat, columns = found
    completion = _first_of(COMPLETION_COLUMNS, fields)
    is_list, is_complete = columns[0] in CHAT_COLUMNS, chat.messages[-1]["role"] == "assistant"
    if (is_list and is_complete) or (not completion and (is_list or is_complete)):
        return found
    if not completion:
        raise UsageError(
            f"there is {columns[0]!r} but no completion in one of {', '.join(COMPLETION_COLUMNS)}. The "
            f"columns are {', '.join(fields)}; name the completion's with --response_column."
        )
    messages = chat.messages + read_turns(fields[completion], completion, "assistant")
    return Chat(messages, chat.tools), [*columns, completion]


def read_context(fields: Mapping[str, Any]) -> tuple[Chat, list[str]] | None:
    """Reads the chat without a completion that has its own column. Returns None if there is no prompt."""
    if (whole := _first_of(CHAT_COLUMNS, fields)) and (
        fields[whole] != "" or not _first_of(PROMPT_COLUMNS, fields)
    ):
        messages, columns = read_messages(fields[whole], whole), [whole]
    elif prompt := _first_of(PROMPT_COLUMNS, fields):
        messages, columns = _read_prompt(fields, prompt)
    elif isinstance(request := fields.get("input"), dict) and "messages" in request:  # OpenAI's preferences
        messages = read_messages(request["messages"], "input")
        chat, used = complete_chat(messages, {**fields, "tools": request.get("tools") or []})
        return chat, ["input", *(name for name in used if name != "tools")]
    elif fields.get("input") not in (None, ""):
        messages, columns = _read_prompt(fields, "input")
    else:
        return None
    chat, used = complete_chat(messages, fields)
    return chat, columns + used


def refuse_media(fields: Mapping[str, Any]) -> None:
    if media := [name for name in MEDIA_COLUMNS if fields.get(name) not in (None, "", [], "[]")]:
        raise UsageError(f"the field {media[0]!r} holds media, and llmtune trains on text only.")


def complete_chat(messages: list[Message], fields: Mapping[str, Any]) -> tuple[Chat, list[str]]:
    """Adds the record's system message and tools."""
    refuse_media(fields)
    columns = []
    if "system" in fields:
        columns.append("system")
        if system := as_text(fields["system"], "system"):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"] != system:
                raise UsageError("the field 'system' differs from the system message. Keep one of them.")
    if not (tools := _first_of(("tools", "functions"), fields)):
        return Chat(messages), columns
    return Chat(messages, _read_tools(fields[tools]) or None), [*columns, tools]


def _first_of(names: tuple[str, ...], fields: Mapping[str, Any]) -> str | None:
    """Picks the first present column, preferring a filled one: a table leaves unused cells empty."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] != ""), next(iter(present), None))


def _read_prompt(fields: Mapping[str, Any], column: str) -> tuple[list[Message], list[str]]:
    messages, columns = read_turns(fields[column], column, "user"), [column]
    for context in (name for name in CONTEXT_COLUMNS if name in fields and name != column):
        columns.append(context)
        parts = (messages[-1]["content"], as_text(fields[context], context))
        messages[-1]["content"] = "\n".join(part for part in parts if part)
    if "history" in fields:
        columns.append("history")
        messages = _read_history(fields["history"]) + messages
    return messages, columns


def read_turns(value: Any, column: str, role: str) -> list[Message]:
    """Reads a prompt or a completion, which may be text, a message, or a list of messages."""
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], column)
    text = as_text(value, column)
    if _MESSAGES_AS_TEXT.match(text):  # in a table's cell
        with suppress(UsageError):
            return read_messages(text, column)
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


def _read_tools(value: Any) -> list[dict[str, Any]]:
    tools = as_list(value, "tools")
    for tool in tools:
        if not isinstance(tool, dict):
            raise UsageError(
                f"the field 'tools' must hold JSON schemas, not {json.dumps(tool, default=str)}."
            )
    # ShareGPT lists bare functions; a server's clients wrap each one.
    return [
        tool
        if "type" in tool and "name" not in tool
        else {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        for tool in tools
    ]
