"""Reads a message's content, which is text, data or typed parts, and its tool calls."""

import re
from typing import Any

from llmtune.data.formats.marks import MARKS, take_mark
from llmtune.data.formats.media import IMAGE, IMAGE_PARTS, ONLY_TEXT_AND_IMAGES, image_in
from llmtune.data.formats.values import as_text, as_text_or_json, plain_keys
from llmtune.data.readers.records import parse_field
from llmtune.errors import UsageError

_TEXT = ("text", "input_text", "output_text")
_REASONING, _CALL = ("thinking", "reasoning"), ("tool_call", "tool_use")
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|video|file|document|resource)(_\w+)?")
_KNOWN_KEYS = {"type", "text", "value", "content", "cache_control", *MARKS}
_ARGUMENTS = ("arguments", "parameters", "args", "input")


class Body:
    """Collects one message's texts and calls, and what of them is not trained. `mark` is the message's."""

    def __init__(self, field: str, role: str, mark: bool | None) -> None:
        self._field, self._role, self._mark = field, role, mark
        self._unknown: dict[str, Any] = {}
        self.texts = {"content": ""}
        self.calls: list[Any] = []
        self.images: list[Any] = []
        self.untrained: list[list[Any]] = []

    def add(self, name: str, value: Any) -> None:
        if (isinstance(value, dict) and not are_parts(value)) or (self._role == "tool" and _is_data(value)):
            value = as_text_or_json(value, self._field)
        for part in value if isinstance(value, list) else [] if value is None else [value]:
            self._add_part(
                name, plain_keys(part) if isinstance(part, dict) else {"type": "text", "text": part}
            )

    def further_keys(self) -> dict[str, Any]:
        """Returns the message's keys beside its texts. A part's unknown keys join them, to get a warning."""
        keys = dict(self._unknown)
        if self.calls:
            keys["tool_calls"] = [_read_call(call, self._field) for call in self.calls]
        if self.images:
            keys["images"] = self._marked_images()
        if self._role != "assistant":
            return keys | {"weight": 1} if self._mark else keys
        has_loss = sum(end - start for _, start, end in self.untrained) < sum(map(len, self.texts.values()))
        if not has_loss and (self._mark is False or (self.untrained and not self.calls)):
            return keys | {"weight": 0}
        return keys | {"untrained": self.untrained} if self.untrained else keys

    def _add_part(self, name: str, part: dict[str, Any]) -> None:
        field, kind, mark = self._field, part.get("type"), take_mark(part, self._field)
        text = next((part[key] for key in (str(kind), "text", "value", "content") if key in part), None)
        if kind in _TEXT:
            self._add_text(name, as_text(text, field if name == "content" else f"{field}.{name}"), mark)
            self._unknown |= {f"{name}.{key}": value for key, value in part.items() if key not in _KNOWN_KEYS}
        elif self._role == "assistant" and kind in _REASONING:
            if isinstance(text, list):  # Mistral's API nests text parts in it
                text = "".join(
                    as_text(item.get("text") if isinstance(item, dict) else item, kind) for item in text
                )
            self._add_text("reasoning_content", as_text(text, kind), mark)
        elif self._role == "system" and kind == "thinking":  # as in the system prompts of Mistral's models
            self._add_text(name, f"[THINK]{as_text(text, kind)}[/THINK]", mark)
        elif self._role == "assistant" and kind in _CALL:
            if mark is False:
                raise UsageError(f"{field} marks a tool call as not trained. Mark the whole message.")
            self.calls.append(parse_field(text, field) if isinstance(text, str) else text or _as_call(part))
        elif kind in IMAGE_PARTS:
            self.images.append(image_in(part))
            self.texts["content"] += IMAGE
        else:
            raise UsageError(f"{field} has a part of type {kind!r}, and {ONLY_TEXT_AND_IMAGES}.")

    def _marked_images(self) -> list[Any]:
        if self._role == "assistant":
            raise UsageError(
                f"{self._field} is the assistant's and has an image, which a model cannot write."
            )
        if (marks := self.texts["content"].count(IMAGE)) != len(self.images):
            raise UsageError(
                f"{self._field} has {len(self.images)} images, and {marks} places or {IMAGE} marks."
            )
        return self.images

    def _add_text(self, name: str, text: str, mark: bool | None) -> None:
        earlier = self.texts.get(name, "")
        self.texts[name] = earlier + text
        if text and (self._mark if mark is None else mark) is False:
            self.untrained.append([name, len(earlier), len(earlier) + len(text)])


def are_parts(value: Any) -> bool:
    """Tells typed parts from other data, which may have a field called `type` too."""
    if isinstance(value, dict):
        return value.keys() == {"type", str(value.get("type"))} and are_parts([value])
    kinds = list(map(_kind, value)) if isinstance(value, list) else []
    return bool(kinds) and all(_PART_TYPE.fullmatch(kind) or kind in (*_REASONING, *_CALL) for kind in kinds)


def take_tool_results(content: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """Returns the results among a user's parts as tools' messages, and the other parts."""
    parts = content if isinstance(content, list) else []
    results = [
        {"role": "tool", "content": part.get("content", ""), "tool_call_id": part.get("tool_use_id", "")}
        for part in parts
        if _kind(part) == "tool_result"
    ]
    return results, [part for part in parts if _kind(part) != "tool_result"]


def _kind(part: Any) -> str:
    return str(part.get("type")) if isinstance(part, dict) else ""


def _is_data(content: Any) -> bool:
    """Tells whether a tool's result is JSON data rather than typed parts. Data may have a `type` too."""
    if isinstance(content, list):
        return not any(_PART_TYPE.fullmatch(_kind(part)) for part in content)
    return isinstance(content, dict)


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
