"""Reads OpenAI and ShareGPT messages into the one form that chat templates take."""

import json
import re
from typing import Any

from llmtune.data.readers.records import Number, parse_field, plain_name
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
    "bot": "assistant",
    "ai": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MOST_MESSAGES = 2000
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|video|file|document|resource)(_\w+)?")
_MEDIA_FIELDS = ("image", "images", "audio", "video")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def as_text(value: Any, field: str) -> str:
    if isinstance(value, int | float):
        return value.text if isinstance(value, Number) else json.dumps(value)
    if not isinstance(value, str):
        raise UsageError(f"the field {field!r} must be text, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"the field {field!r} holds half of a surrogate pair, which is not text.") from None
    return value


def as_list(value: Any, field: str) -> list[Any]:
    """Returns a list, which a table may store as JSON text."""
    if isinstance(value, str):
        value = parse_field(value, field) if value.strip() else []
    if not isinstance(value, list):
        raise UsageError(f"the field {field!r} must be a list, not {type(value).__name__}.")
    return value


def read_messages(value: Any, field: str) -> list[Message]:
    items = as_list(value, field)
    if len(items) > MOST_MESSAGES:
        raise UsageError(f"the field {field!r} has more than {MOST_MESSAGES:,} messages, which is the limit.")
    messages = [_read_message(item, f"{field}[{index}]") for index, item in enumerate(items)]
    if not messages:
        raise UsageError(f"the field {field!r} has no messages.")
    return messages


def read_transcript(text: str, field: str) -> list[Message] | None:
    """Reads a Human:/Assistant: transcript, or returns None. An empty last Assistant: turn is dropped."""
    before, *parts = _SPEAKER.split(text)
    speakers, said = parts[::2], parts[1::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return None
    turns = [{"role": speaker, "content": content} for speaker, content in zip(speakers, said, strict=True)]
    is_open = speakers[-1] == "Assistant" and not said[-1].strip() and field not in ("chosen", "rejected")
    if speakers[-1] == "Assistant" and not is_open and field not in ("chosen", "rejected"):
        return None  # a question that quotes a dialogue
    return read_messages(turns[: len(turns) - is_open], field)


def _read_message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise UsageError(f"{field} must be an object with a role and content, not {type(item).__name__}.")
    message = {plain_name(key): value for key, value in item.items() if value is not None}
    speaker = plain_name(message.pop("role", None) or message.pop("from", "")).replace(" ", "_")
    content = message.pop("content" if "content" in message else "value", None)
    if speaker not in ROLES:
        raise UsageError(f"{field} has the role {speaker!r}. Known roles: {', '.join(ROLES)}.")

    if media := [name for name in _MEDIA_FIELDS if message.get(name)]:
        raise UsageError(f"{field} holds media in {media[0]!r}, and llmtune trains on text only.")
    if isinstance(content, list) and ROLES[speaker] == "assistant":
        content = _take_typed_parts(content, message)
    elif ROLES[speaker] == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    for name in message.keys() & REASONING_FIELDS:
        message[name] = as_text(message[name], f"{field}.{name}")

    calls = list(as_list(message.pop("tool_calls", []), f"{field}.tool_calls"))
    if speaker == "function_call":
        called, content = parse_field(content, field) if isinstance(content, str) else content, None
        calls += called if isinstance(called, list) else [called]
    elif "function_call" in message:
        calls.append(message.pop("function_call"))
    if calls:
        message["tool_calls"] = [_read_call(call, field) for call in calls]
    elif content is None:
        raise UsageError(f"{field} has no content.")
    if message.get("weight") in ("0", "1"):
        message["weight"] = int(message["weight"])
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(f"{field} has the weight {message['weight']!r}; only 0 and 1 are supported.")
    return {"role": ROLES[speaker], "content": _read_content(content, field), **message}


def _is_data(content: Any) -> bool:
    """Tells whether a tool's result is JSON data rather than typed parts. Data may have a `type` too."""
    if isinstance(content, list):
        kinds = (str(part.get("type")) for part in content if isinstance(part, dict))
        return not any(map(_PART_TYPE.fullmatch, kinds))
    return isinstance(content, dict)


def _take_typed_parts(parts: list[Any], message: Message) -> list[Any]:
    """Moves reasoning among a completion's parts into its field, and returns the others."""
    others = []
    for part in parts:
        if isinstance(part, dict) and (kind := part.get("type")) in ("thinking", "reasoning"):
            thought = as_text(part.get(kind, part.get("text")), kind)
            message["reasoning_content"] = (
                as_text(message.get("reasoning_content", ""), "reasoning_content") + thought
            )
        else:
            others.append(part)
    return others


def _read_content(content: Any, field: str) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content, field)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in (*_TEXT_PARTS, "str"):
            raise UsageError(f"{field} has a part of type {kind!r}, and llmtune trains on text only.")
    return "".join(as_text(part if isinstance(part, str) else part.get("text"), field) for part in content)


def _read_call(call: Any, field: str) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UsageError(f"{field} has a tool call without a name.")
    function = dict(function)
    arguments = function.pop(next((key for key in _ARGUMENTS if key in function), ""), None) or {}
    # Templates expect an object and would quote text a second time. Servers parse it too.
    if isinstance(arguments, str):
        arguments = parse_field(arguments, f"{field}.arguments")
    if not isinstance(arguments, dict) or not isinstance(function["name"], str):
        raise UsageError(f"{field} has a tool call whose name is not text, or whose arguments are no object.")
    return {**call, "function": {**function, "arguments": arguments}}
