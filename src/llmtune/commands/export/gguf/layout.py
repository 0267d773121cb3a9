"""Learns how a chat template lays a chat out, so that Ollama's Go template can do the same.

A chat is a row of slots: a question, reasoning, a call's name, an argument's key, and so on. This renders
many short chats with a mark in each slot, and notes the text that the template puts between two kinds.
"""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.samples import MARK
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message
from llmtune.errors import UsageError

SYSTEM, TOOLS = f"{MARK}system", f"{MARK}tools"  # stand for those in an opening
_MODES: dict[str, dict[str, Any]] = {  # by the `think` of Ollama's request
    "": {},
    "off": {"enable_thinking": False},
    "low": {"reasoning_effort": "low"},
    "high": {"reasoning_effort": "high"},
}
_ARGUMENTS = ((), ("text",), ("value",), ("text", "value"), ("value", "text"))  # a value is any but a text
_CALL_ID = "call00001"
_PARAMETERS = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Where."}},
    "required": ["place"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": _PARAMETERS}}
    for name in ("look", "walk")
]


class _Sample:
    """Builds a chat of marks. A slot before the last question is of another kind, such as `past name`."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.kinds: dict[str, str] = {}  # by each spelling of a mark

    def mark(self, kind: str) -> Any:
        number = 7301900 + len(self.kinds)
        if kind.endswith("value"):
            self.kinds[str(number)] = kind
            return number
        mark = f"{MARK}{number}x" + '"y' * (not kind.endswith(("name", "key")))  # to see if it is escaped
        self.kinds |= {json.dumps(mark)[1:-1]: kind, mark: kind}
        if '"' in mark:
            self.kinds[json.dumps(mark)] = kind
        return mark

    def ask(self) -> "_Sample":
        self.messages.append({"role": "user", "content": self.mark("user")})
        return self

    def answer(self, turn: str, thinks: bool) -> "_Sample":
        self.messages.append(self._reply(turn, thinks) | {"content": self.mark(f"{turn}answer")})
        return self

    def call(self, turn: str, thinks: bool, remarks: bool, *arguments: tuple[str, ...]) -> "_Sample":
        calls, results = [], []
        for kinds in arguments:
            name = self.mark(f"{turn}name")
            values = {self.mark(f"{turn}key"): self.mark(turn + kind) for kind in kinds}
            calls.append(
                {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": values}}
            )
            content = self.mark(f"{turn}result")
            results.append({"role": "tool", "name": name, "tool_call_id": _CALL_ID, "content": content})
        remark = self.mark(f"{turn}remark") if remarks else ""
        self.messages += [self._reply(turn, thinks) | {"content": remark, "tool_calls": calls}, *results]
        return self

    def _reply(self, turn: str, thinks: bool) -> Message:
        return {"role": "assistant"} | ({"reasoning_content": self.mark(f"{turn}thinking")} if thinks else {})


def _samples(with_calls: bool, with_reasoning: bool) -> Iterator[_Sample]:
    thinking = (False, True) if with_reasoning else (False,)
    yield _Sample().ask()
    yield _Sample().ask().answer("past ", False).ask().answer("past ", False).ask()
    for thinks in thinking:
        yield _Sample().ask().answer("past ", thinks).ask()
        yield _Sample().ask().answer("", thinks)
    for turn, thinks, remarks in (
        itertools.product(("", "past "), thinking, (False, True)) if with_calls else ()
    ):
        calls = [[kinds, *more] for kinds in _ARGUMENTS for more in ([], [()])]
        for arguments in calls if not (thinks or remarks) else calls[:1]:
            sample = _Sample().ask().call(turn, thinks, remarks, *arguments).call(turn, thinks, remarks, ())
            yield sample.answer(turn, thinks).ask() if turn else sample
        if not turn:
            yield _Sample().ask().call(turn, thinks, False, ()).answer(turn, thinks)


class Layout:
    def __init__(self, renderer: ChatRenderer, with_calls: bool) -> None:
        self._renderer = renderer
        self.openings: dict[str, str] = {}  # the text before the first question, by `mode/system/tools`
        self.between: dict[str, str] = {}  # by `kind>kind`. The last kind is `reply`, and the mode.
        self.quoted: set[str] = set()  # the kinds that are written as JSON strings
        self.differs = False  # the template's text depends on more than the two kinds
        self.listing, self.separator = self._find_listing() if with_calls else (None, "")
        for mode in _MODES:
            for with_system, with_tools in itertools.product((False, True), (False, bool(self.listing))):
                self._learn_opening(mode, with_system, with_tools)
        if "//" not in self.openings:
            raise UsageError("The chat template does not write a question, so Ollama cannot be given it.")
        for sample in _samples(bool(self.listing), renderer.reasoning.is_native):
            self._learn(sample, "")
        longer = _Sample().ask().answer("past ", False).ask()
        longer.messages.insert(0, {"role": "system", "content": SYSTEM})
        self._learn(longer, "")
        for mode in _MODES:
            self._learn(_Sample().ask(), mode)
            if self.listing:
                self._learn(_Sample().ask().call("", False, False, ()), mode)
            for kind in ("user", "result"):  # a template may refuse a mode
                self.between.setdefault(f"{kind}>reply{mode}", self.between.get(f"{kind}>reply", ""))

    def writes(self, kind: str) -> bool:
        return any(step.endswith(f">{kind}") for step in self.between)

    def _text(self, messages: list[Message], with_tools: bool, mode: str = "") -> str:
        """Returns nothing for a chat that the template refuses."""
        with suppress(UsageError):
            switch = self._renderer.reasoning.switch
            options = switch.translated(_MODES[mode]) if switch else _MODES[mode]
            chat = Chat(messages, _TOOLS if with_tools else None, options)
            return self._renderer.text(chat, add_generation_prompt=messages[-1]["role"] != "assistant")
        return ""

    def _find_listing(self) -> tuple[str | None, str]:
        """Returns the form in which the prompt lists a tool, and the text between two."""
        prompt = self._text(_Sample().ask().messages, with_tools=True)
        for form in _listed(_TOOLS[0]):
            first, second = (re.escape(_listed(tool)[form]) for tool in _TOOLS)
            if listed := re.search(f"{first}(.*?){second}", prompt, re.DOTALL):
                return form, listed[1]
        return None, ""

    def _learn_opening(self, mode: str, with_system: bool, with_tools: bool) -> None:
        def key(mode: str, with_system: bool) -> str:
            return f"{mode}/{'system' * with_system}/{'tools' * with_tools}"

        messages = [{"role": "system", "content": SYSTEM}] * with_system + [
            {"role": "user", "content": f"{MARK}x"}
        ]
        opening, question, _ = self._text(messages, with_tools, mode).partition(f"{MARK}x")
        if self.listing:
            opening = opening.replace(
                self.separator.join(_listed(tool)[self.listing] for tool in _TOOLS), TOOLS
            )
        if question and (SYSTEM in opening) == with_system:
            self.openings[key(mode, with_system)] = opening
        elif mode and key("", with_system) in self.openings:
            self.openings[key(mode, with_system)] = self.openings[key("", with_system)]
        elif key(mode, False) in self.openings:  # Ollama cannot refuse a system message, as some templates do
            self.openings[key(mode, with_system)] = f"{self.openings[key(mode, False)]}{SYSTEM}\n\n"

    def _learn(self, sample: _Sample, mode: str) -> None:
        has_calls = any("tool_calls" in message for message in sample.messages)
        marks = "|".join(map(re.escape, sorted(sample.kinds, key=len, reverse=True)))
        _, *parts = re.split(f"({marks})", self._text(sample.messages, has_calls, mode))
        found, kinds = parts[::2], []
        for index, mark in enumerate(found):
            kind = sample.kinds[mark]
            kinds.append(kind.replace("name", "caller") if mark in found[:index] else kind)  # of a result
            self.quoted |= {kind} if mark.startswith('"') else set()
        kinds += [f"reply{mode}"] * (sample.messages[-1]["role"] != "assistant")
        steps = [
            (f"{before}>{kind}", text)
            for (before, kind), text in zip(itertools.pairwise(kinds), parts[1::2], strict=False)
        ]
        for step, text in steps[-1:] if mode else steps:
            self.differs |= self.between.setdefault(step, text) != text


def _listed(tool: dict[str, Any]) -> dict[str, str]:
    """Spells a sample tool in each form that ollama.go.jinja can write."""
    name = tool["function"]["name"]
    return {
        "json": json.dumps(tool),
        "indented": json.dumps(tool, indent=4),
        "function": json.dumps(tool["function"]),
        "typescript": f"// Acts.\ntype {name} = (_: {{\n// Where.\nplace: string,\n}}) => any;",
        "xml": f"<name>{name}</name>\n<description>Acts.</description>\n<parameters>\n<parameter>\n"
        "<name>place</name>\n<type>string</type>\n<description>Where.</description>\n</parameter>\n"
        '<required>["place"]</required>\n</parameters>',
    }
