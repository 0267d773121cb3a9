"""Reads other tools' messages into the one form that chat templates take.

Two keys say what is trained. `weight` is 0 on a completion without loss, and 1 on any other message that
asks for loss. `untrained` lists the parts of a completion without loss, each as a field, a start and an end.
"""

import re
from typing import Any

from llmtune.data.formats.marks import DETAILS, take_mark, untrained_spans
from llmtune.data.formats.media import IMAGE, images_of
from llmtune.data.formats.parts import Body, take_tool_results
from llmtune.data.formats.values import as_list, plain_keys
from llmtune.data.readers.records import parse_field, plain_name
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
_CONTENTS = ("content", "value", "text", "message")
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))  # two turns in one object
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def read_messages(value: Any, field: str) -> list[Message]:
    items = as_list(value, field)
    if len(items) > MOST_MESSAGES:
        raise UsageError(f"the field {field!r} has more than {MOST_MESSAGES:,} messages, which is the limit.")
    messages: list[Message] = []
    for index, item in enumerate(items):
        for turn in _turns_in(item, f"{field}[{index}]"):
            is_piece = _speaker(turn) == "tool_call" or bool(turn.keys() & {"loss", "loss_scale"})
            message = _read_message(turn, f"{field}[{index}]")
            if not (is_piece and messages and _join(messages[-1], message)):
                messages.append(message)
    if not messages:
        raise UsageError(f"the field {field!r} has no messages.")
    return messages


def is_message(value: Any) -> bool:
    """Tells a message from other data, which may have a field called `role` or `from` too."""
    item = plain_keys(value) if isinstance(value, dict) else {}
    has_body = item.keys() & {"content", "value", "tool_calls", "function_call"}
    return bool(has_body and _speaker(item) in ROLES) or {"role", "content"} <= item.keys()


def read_transcript(text: str, field: str) -> list[Message] | None:
    """Reads a Human:/Assistant: transcript, or returns None. An empty last Assistant: turn is dropped."""
    before, *parts = _SPEAKER.split(text)
    speakers, contents = parts[::2], parts[1::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return None
    turns = [
        {"role": speaker, "content": content} for speaker, content in zip(speakers, contents, strict=True)
    ]
    is_open = speakers[-1] == "Assistant" and not contents[-1].strip() and field not in ("chosen", "rejected")
    if speakers[-1] == "Assistant" and not is_open and field not in ("chosen", "rejected"):
        return None  # a question that quotes a dialogue
    return read_messages(turns[: len(turns) - is_open], field)


def _speaker(item: dict[str, Any]) -> str:
    return re.sub("[ -]", "_", plain_name(item.get("role") or item.get("from", "")))


def _turns_in(item: Any, field: str) -> list[dict[str, Any]]:
    """Returns the item alone, unless it holds a whole exchange, or tools' results as a user's parts."""
    if not isinstance(item, dict):
        raise UsageError(f"{field} must be an object with a role and content, not {type(item).__name__}.")
    item = plain_keys(item)
    if not _speaker(item) and (keys := next((pair for pair in _EXCHANGES if item.keys() >= set(pair)), None)):
        system = [{"role": "system", "content": text}] if (text := item.pop("system", None)) else []
        question = {"role": "user", "content": item.pop(keys[0])}
        answer = {"role": "assistant", "content": item.pop(keys[1])}
        return [*system, question, item | answer]
    results, others = take_tool_results(item.get("content"))
    return [*results, *([item | {"content": others}] if others else [])] if results else [item]


def _read_message(item: dict[str, Any], field: str) -> Message:
    message, speaker = dict(item), _speaker(item)
    message.pop("role" if message.get("role") else "from", None)
    content = next((message.pop(key) for key in _CONTENTS if key in message), None)
    if not (role := ROLES.get(speaker)):
        problem = f"the role {speaker!r}" if speaker else f"no role, only {', '.join(item) or 'nulls'}"
        raise UsageError(f"{field} has {problem}. Known roles: {', '.join(ROLES)}.")
    images, name = images_of(message, f"in {field}, the key")
    if name:
        del message[name]

    body = Body(field, role, take_mark(message, field))
    body.calls += as_list(message.pop("tool_calls", []), f"{field}.tool_calls")
    if speaker in ("function_call", "tool_call"):
        called, content = parse_field(content, field) if isinstance(content, str) else content, None
        body.calls += called if isinstance(called, list) else [called]
    elif "function_call" in message:
        body.calls.append(message.pop("function_call"))
    if not body.calls and content is None:
        raise UsageError(f"{field} has no content.")
    for name in filter(message.__contains__, REASONING_FIELDS):
        body.add(name, message.pop(name))
    body.add("content", content)
    if images and IMAGE not in body.texts["content"]:  # as in Ollama's API
        body.texts["content"] = IMAGE * len(images) + body.texts["content"]
    body.images += images
    for key in message.keys() & DETAILS:
        spans = untrained_spans(message.pop(key), len(body.texts["content"]), f"{field}.{key}")
        body.untrained += [["content", *span] for span in spans]
    return {"role": role, **body.texts, **message, **body.further_keys()}


def _join(earlier: Message, later: Message) -> bool:
    """Adds a message to the completion before it, because ms-swift writes one completion in several."""
    is_plain = later.keys() <= {"role", "content", "tool_calls", "weight"}
    if not (is_plain and earlier["role"] == later["role"] == "assistant"):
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
