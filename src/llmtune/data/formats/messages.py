"""Reads other tools' messages into the one form that chat templates take.

Two keys say what is trained. `weight` is 0 on a completion without loss, and 1 on any other message that
asks for loss. `untrained` lists the parts of a completion without loss, each as a field, a start and an end.
"""

import json
import re
from typing import Any

from llmtune.data.formats.marks import DETAILS, MARKS, take_mark, untrained_spans
from llmtune.data.readers.records import Number, parse_field, plain_name
from llmtune.errors import UsageError

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "ai": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "observations": "tool",
    "tool_response": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MOST_MESSAGES = 2000
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CONTENTS = ("content", "value", "text", "message")
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))  # two turns in one object
_TEXT_PARTS = ("text", "input_text", "output_text")
_OF_A_COMPLETION = ("thinking", "reasoning", "tool_call", "tool_use")  # types of parts
_OF_A_PART = {
    "type",
    "text",
    "value",
    "content",
    "thinking",
    "reasoning",
    "signature",
    "cache_control",
    *MARKS,
}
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


def as_text_or_json(value: Any, field: str) -> str:
    """Writes an object or a list as JSON, which is how a model reads or generates one."""
    is_data = isinstance(value, dict | list)
    return as_text(json.dumps(value, ensure_ascii=False, default=str) if is_data else value, field)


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
    messages: list[Message] = []
    for index, item in enumerate(items):
        for turn in _turns_in(item, f"{field}[{index}]"):
            is_piece = _speaker(turn) == "tool_call" or bool(turn.keys() & {"loss", "loss_scale"})
            message = _read_message(turn, f"{field}[{index}]")
            if not (is_piece and messages and _continue(messages[-1], message)):
                messages.append(message)
    if not messages:
        raise UsageError(f"the field {field!r} has no messages.")
    return messages


def is_message(value: Any) -> bool:
    """Tells a message from other data, which may have a field called `role` or `from` too."""
    item = _plain(value) if isinstance(value, dict) else {}
    has_body = item.keys() & {"content", "value", "tool_calls", "function_call"}
    return bool(has_body and _speaker(item) in ROLES) or {"role", "content"} <= item.keys()


def are_parts(value: Any) -> bool:
    """Tells typed parts from other data, which may have a field called `type` too."""
    if isinstance(value, dict):
        return value.keys() == {"type", str(value.get("type"))} and are_parts([value])
    kinds = (
        [str(each.get("type")) if isinstance(each, dict) else "" for each in value]
        if isinstance(value, list)
        else []
    )
    return bool(kinds) and all(_PART_TYPE.fullmatch(kind) or kind in _OF_A_COMPLETION for kind in kinds)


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


def _plain(item: dict[Any, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in item.items() if value is not None}


def _speaker(item: dict[str, Any]) -> str:
    return re.sub("[ -]", "_", plain_name(item.get("role") or item.get("from", "")))


def _turns_in(item: Any, field: str) -> list[dict[str, Any]]:
    """Returns the item alone, unless it holds a whole exchange, or tools' results as a user's parts."""
    if not isinstance(item, dict):
        raise UsageError(f"{field} must be an object with a role and content, not {type(item).__name__}.")
    item = _plain(item)
    if not _speaker(item) and (keys := next((each for each in _EXCHANGES if item.keys() >= set(each)), None)):
        system = [{"role": "system", "content": text}] if (text := item.pop("system", None)) else []
        question, answer = map(item.pop, keys)
        return [
            *system,
            {"role": "user", "content": question},
            item | {"role": "assistant", "content": answer},
        ]
    parts = item["content"] if isinstance(item.get("content"), list) else []
    if not (
        results := [each for each in parts if isinstance(each, dict) and each.get("type") == "tool_result"]
    ):
        return [item]
    tools = [
        {"role": "tool", "content": each.get("content", ""), "tool_call_id": each.get("tool_use_id", "")}
        for each in results
    ]
    others = [each for each in parts if each not in results]
    return [*tools, item | {"content": others}] if others else tools


def _read_message(item: dict[str, Any], field: str) -> Message:
    message, speaker = dict(item), _speaker(item)
    message.pop("role" if message.get("role") else "from", None)
    content = next((message.pop(key) for key in _CONTENTS if key in message), None)
    if not (role := ROLES.get(speaker)):
        problem = (
            f"the role {speaker!r}" if speaker else f"no role, only {', '.join(item) or 'an empty object'}"
        )
        raise UsageError(f"{field} has {problem}. Known roles: {', '.join(ROLES)}.")
    if media := [name for name in _MEDIA_FIELDS if message.get(name)]:
        raise UsageError(f"{field} holds media in {media[0]!r}, and llmtune trains on text only.")

    mark, calls = (
        take_mark(message, field),
        list(as_list(message.pop("tool_calls", []), f"{field}.tool_calls")),
    )
    if speaker in ("function_call", "tool_call"):
        called, content = parse_field(content, field) if isinstance(content, str) else content, None
        calls += called if isinstance(called, list) else [called]
    elif "function_call" in message:
        calls.append(message.pop("function_call"))
    if not calls and content is None:
        raise UsageError(f"{field} has no content.")
    if (isinstance(content, dict) and not are_parts(content)) or (role == "tool" and _is_data(content)):
        content = as_text_or_json(content, field)

    given = {name: message.pop(name) for name in REASONING_FIELDS if name in message}
    pieces = [each for name, value in given.items() for each in _read_pieces(value, name, role, calls, field)]
    pieces += _read_pieces(content, "content", role, calls, field)
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:  # an unknown key gets a warning
            message |= {
                f"content.{key}": value for key, value in _plain(part).items() if key not in _OF_A_PART
            }
    texts, untrained = {"content": ""}, list[list[Any]]()
    for name, text, own in pieces:
        start, texts[name] = len(texts.get(name, "")), texts.get(name, "") + text
        if text and (mark if own is None else own) is False:
            untrained.append([name, start, start + len(text)])
    for key in message.keys() & DETAILS:
        spans = untrained_spans(message.pop(key), len(texts["content"]), f"{field}.{key}")
        untrained += [["content", *span] for span in spans]

    message = {"role": role, **texts, **message}
    if calls:
        message["tool_calls"] = [_read_call(call, field) for call in calls]
    if role != "assistant":
        return message | {"weight": 1} if mark else message
    has_loss = sum(end - start for _, start, end in untrained) < sum(map(len, texts.values()))
    if not has_loss and (mark is False or (untrained and not calls)):
        return message | {"weight": 0}
    return message | {"untrained": untrained} if untrained else message


def _continue(earlier: Message, later: Message) -> bool:
    """Adds a message to the completion before it, because ms-swift writes one completion in several."""
    if not earlier["role"] == later["role"] == "assistant" or later.keys() - {
        "role",
        "content",
        "tool_calls",
        "weight",
    }:
        return False
    if "tool_calls" in earlier:
        if "tool_calls" in later:  # the first call's mark holds for all
            earlier["tool_calls"] += later["tool_calls"]
        return "tool_calls" in later
    start, end = len(earlier["content"]), len(earlier["content"]) + len(later["content"])
    if "weight" in later and "weight" not in earlier:
        if "tool_calls" in later:
            raise UsageError("a tool call is marked as not trained, and the text that goes with it is not.")
        earlier.setdefault("untrained", []).append(["content", start, end])
    elif "weight" in earlier and "weight" not in later:
        del earlier["weight"]
        earlier["untrained"] = [
            [name, 0, len(earlier[name])] for name in ("content", *REASONING_FIELDS) if earlier.get(name)
        ]
    earlier["content"] += later["content"]
    if "tool_calls" in later:
        earlier["tool_calls"] = later["tool_calls"]
    return True


def _is_data(content: Any) -> bool:
    """Tells whether a tool's result is JSON data rather than typed parts. Data may have a `type` too."""
    if isinstance(content, list):
        kinds = (str(part.get("type")) for part in content if isinstance(part, dict))
        return not any(map(_PART_TYPE.fullmatch, kinds))
    return isinstance(content, dict)


def _read_pieces(
    value: Any, name: str, role: str, calls: list[Any], field: str
) -> list[tuple[str, str, bool | None]]:
    """Reads text or typed parts, each as its field, text and mark. Tool calls among them go to `calls`."""
    pieces: list[tuple[str, str, bool | None]] = []
    for given in value if isinstance(value, list) else [] if value is None else [value]:
        part = _plain(given) if isinstance(given, dict) else {"type": "text", "text": given}
        kind, mark = part.get("type"), take_mark(part, field)
        text = next((part[key] for key in (str(kind), "text", "value", "content") if key in part), None)
        if kind in _TEXT_PARTS:
            pieces.append((name, as_text(text, field if name == "content" else f"{field}.{name}"), mark))
        elif role == "assistant" and kind in ("thinking", "reasoning"):
            pieces.append(("reasoning_content", as_text(text, str(kind)), mark))
        elif role == "assistant" and kind in ("tool_call", "tool_use"):
            if mark is False:
                raise UsageError(f"{field} marks a tool call as not trained. Mark the whole message.")
            calls.append(parse_field(text, field) if isinstance(text, str) else text or _as_call(part))
        else:
            raise UsageError(f"{field} has a part of type {kind!r}, and llmtune trains on text only.")
    return pieces


def _as_call(part: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in part.items() if key not in ("type", "id")}
    return {"type": "function", "function": function} | ({"id": part["id"]} if "id" in part else {})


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
