"""Reads OpenAI and ShareGPT messages into the one form that chat templates take."""

import json
from typing import Any

from llmtune.errors import UsageError

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}


def as_text(value: Any, field: str) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UsageError(f"the field {field!r} must be text, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"the field {field!r} holds half of a surrogate pair, which is not text.") from None
    return value


def as_list(value: Any, field: str) -> list[Any]:
    """A list, or JSON text of one, which is how a table stores it."""
    if isinstance(value, str):
        value = _parse_json(value, field) if value.strip() else []
    if not isinstance(value, list):
        raise UsageError(f"the field {field!r} must be a list, not {type(value).__name__}.")
    return value


def read_messages(value: Any, field: str) -> list[Message]:
    messages = [_read_message(item, f"{field}[{index}]") for index, item in enumerate(as_list(value, field))]
    if not messages:
        raise UsageError(f"the field {field!r} has no messages.")
    return messages


def _read_message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise UsageError(f"{field} must be an object with a role and content, not {type(item).__name__}.")
    message = {key: value for key, value in item.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    content = message.pop("content" if "content" in message else "value", None)
    if speaker not in ROLES:
        raise UsageError(f"{field} has the role {speaker!r}. Known roles: {', '.join(ROLES)}.")

    calls = as_list(message.pop("tool_calls", []), f"{field}.tool_calls")
    if speaker == "function_call":
        called, content = _parse_json(content, field) if isinstance(content, str) else content, None
        calls += called if isinstance(called, list) else [called]
    elif "function_call" in message:
        calls.append(message.pop("function_call"))
    if calls:
        message["tool_calls"] = [_read_call(call, field) for call in calls]
    elif content is None:
        raise UsageError(f"{field} has no content.")
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(f"{field} has the weight {message['weight']!r}; only 0 and 1 are supported.")
    return {"role": ROLES[speaker], "content": _read_content(content, field), **message}


def _read_content(content: Any, field: str) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content, field)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind != "text":
            raise UsageError(f"{field} has a part of type {kind!r}, and llmtune trains on text only.")
    return "".join(as_text(part.get("text"), field) for part in content)


def _read_call(call: Any, field: str) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UsageError(f"{field} has a tool call without a name.")
    arguments = function.get("arguments") or {}
    # Templates expect an object and would quote text a second time. Servers parse it too.
    if isinstance(arguments, str):
        arguments = _parse_json(arguments, f"{field}.arguments")
    return {**call, "function": {**function, "arguments": arguments}}


def _parse_json(text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(f"the field {field!r} is not valid JSON ({error}).") from None
