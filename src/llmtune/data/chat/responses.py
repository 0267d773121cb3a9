"""Reads a reply out of generated tokens, and its tool calls with transformers' parser.

That parser needs a response template, which few tokenizers have. llmtune takes the first candidate that
reads back a call and a text as the chat template writes them.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from llmtune.core import compat
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.samples import CALL, COMPLETION, MARK, QUESTION, RESULT
from llmtune.data.chat.tokenizing import decode_continuation, encode_continuation
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message
from llmtune.errors import UsageError
from llmtune.result import Reply, ToolCall

Tools = list[dict[str, Any]] | None

_SAMPLE = ToolCall("look", {"place": "Lima", "days": 3})
_TYPES = {
    "place": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
}
_TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": _TYPES}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL = CALL | {"tool_calls": [CALL["tool_calls"][0] | {"function": vars(_SAMPLE)}]}
_UNFINISHED = re.compile(r"\s*([<\[]\S*|\ufffd+)\Z")
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class ResponseReader:
    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer

    @functools.cached_property
    def written_call(self) -> str | None:
        """Returns a sample call as the model would generate it, or None if the template writes none."""
        with suppress(UsageError):
            turn = self._renderer.turn(Chat([QUESTION, _CALL], _TOOLS), 1)
            if "Lima" in (text := self._decoded(turn.prompt, turn.completion)):
                return text
        return None

    @functools.cached_property
    def template(self) -> dict[str, Any] | None:
        if not (written := self.written_call):
            return None
        prompt = self._renderer.text(Chat([QUESTION], _TOOLS), add_generation_prompt=True)
        turn = self._renderer.turn(Chat([QUESTION, COMPLETION], _TOOLS), 1)
        answer = self._decoded(turn.prompt, turn.completion)
        for candidate in self._candidates(prompt, written):
            with suppress(*_MALFORMED):
                called, text = (
                    self._parse(candidate, prompt, sample, _TOOLS) for sample in (written, answer)
                )
                if (called, called.tool_calls, text) == ("", [_SAMPLE], MARK):
                    return candidate
        return None

    def require(self, purpose: str) -> None:
        if not self.written_call:
            raise UsageError(
                f"{purpose} needs a chat template that writes tool calls, such as --template chatml."
            )
        if not self.template:
            raise UsageError(
                f"{purpose} cannot read this template's tool calls, which look like {self.written_call!r}. "
                "Add a response_template to the model's tokenizer_config.json."
            )

    def read(self, prompt: list[int], ids: list[int], tools: Tools, parses: bool = True) -> Reply:
        """Returns the completion as answer, reasoning and calls. A malformed call is part of the answer."""
        if parses and self.template and (reply := self.try_reading(prompt, ids, tools)) is not None:
            return reply
        answer = self._renderer.answers.read(prompt, ids)
        return Reply(answer.text, (), answer.reasoning, self._renderer.has_stopped(ids))

    def try_reading(self, prompt: list[int], ids: list[int], tools: Tools) -> Reply | None:
        """Returns None if a call is malformed. A call that the model only thinks about does not count."""
        answer, before = self._renderer.answers.read(prompt, ids), self._decoded([], prompt)
        try:
            parsed = self._parse(self.template, before, answer.unreasoned, tools)
            # Gemma's turn goes on after a tool's result, so the parser also returns the turn's earlier text.
            earlier = "" if parsed in answer.unreasoned else self._parse(self.template, before, "", tools)
        except _MALFORMED:
            return None
        text = self._after_block(parsed.removeprefix(earlier)) if parsed.tool_calls else answer.text.strip()
        return Reply(text, parsed.tool_calls, answer.reasoning, self._renderer.has_stopped(ids))

    def ids_of_results(
        self,
        calls: Sequence[ToolCall],
        results: Sequence[str],
        tools: Tools,
        options: dict[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """Returns what the template puts between a turn that calls tools and the model's next turn.

        The turn itself is a stand-in, because some templates rewrite it once something follows.
        """
        marked = Reply("", [*calls[:-1], ToolCall(calls[-1].name, {"place": MARK})]).message
        chat = Chat([QUESTION, marked, *self.as_messages(calls, results)], tools, options or {})
        rest = self._renderer.text(chat, add_generation_prompt=True).partition(MARK)[2]
        ids = encode_continuation(self._tokenizer, rest, limit)
        if (end := next((at for at, token in enumerate(ids) if token in self._renderer.stops), None)) is None:
            raise UsageError("The chat template writes no end token between a tool call and its result.")
        return ids[end + 1 :]

    def as_messages(self, calls: Sequence[ToolCall], results: Sequence[str]) -> list[Message]:
        numbered = Reply("", calls).message["tool_calls"]
        return [
            {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}
            for call, text in zip(numbered, results, strict=True)
        ]

    def text_so_far(self, prompt: list[int], ids: list[int], tools: Tools) -> Reply:
        """Returns the part of an unfinished completion that is sure to be answer, and not part of a call."""
        answer = self._renderer.answers.read(prompt, ids)
        # The end of the reasoning may be a piece of its closing tag, or of a character.
        reasoning = answer.reasoning if answer.text else _UNFINISHED.sub("", answer.reasoning or "")
        if not answer.text or self._renderer.answers.is_undecided(prompt, ids):
            return Reply("", (), reasoning)
        if not tools:
            return Reply(answer.text.rstrip("\ufffd"), (), answer.reasoning)
        before, text = self._decoded([], prompt), answer.unreasoned.rstrip("\ufffd")
        try:
            events = self._tokenizer.get_response_parser(self.template, prefix=before, tools=tools).feed(text)
        except _MALFORMED:
            return Reply("")
        chunks = (
            event for event in events if event["type"] == "region_chunk" and event["field"] == "content"
        )
        return Reply(self._after_block("".join(chunk["text"] for chunk in chunks)), (), answer.reasoning)

    def _after_block(self, content: str) -> str:
        """A response template may not know the tags of reasoning, and then leaves them in the content."""
        return re.sub(rf"\A{self._renderer.reasoning.empty_block}", "", content).strip()

    def _parse(self, template: Any, before: str, text: str, tools: Tools) -> Reply:
        message = self._tokenizer.parse_response(text, template, prefix=before, tools=tools)
        functions = [call["function"] for call in message.get("tool_calls") or []]
        calls = [ToolCall(function["name"], function.get("arguments") or {}) for function in functions]
        if not all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls):
            raise ValueError("A call is malformed.")
        json.dumps(functions, ensure_ascii=False).encode()  # which refuses half of a surrogate pair
        return Reply((message.get("content") or "").strip(), calls)

    def _decoded(self, before: list[int], ids: list[int]) -> str:
        return decode_continuation(self._tokenizer, before, ids, keeps_special=True)

    def _candidates(self, prompt: str, written: str) -> Iterator[dict[str, Any]]:
        if declared := getattr(self._tokenizer, "response_template", None):
            yield declared
        with suppress(UsageError):  # from a template that takes no results
            if derived := self._derived(prompt, written):
                yield derived
        yield from compat.response_templates_of_trl()

    def _derived(self, prompt: str, written: str) -> dict[str, Any] | None:
        """Describes the commonest forms: a JSON list or object between tags, and a name before JSON."""
        stops = sorted(self._tokenizer.decode([token]) for token in self._renderer.stops)
        call_json, arguments = (re.escape(json.dumps(value)) for value in (vars(_SAMPLE), _SAMPLE.arguments))
        form: dict[str, Any]
        if tags := re.search(rf"(\S+>)\s*\[{call_json}\]\s*(\S+?>)", written):
            form = {"open": tags[1], "close": tags[2], "repeats": False, "transform_each": True}
            function: Any = {"name": "{name}", "arguments": "{arguments}"}
        elif tags := re.search(rf"(\S+)\s*{call_json}\s*(\S+?[>\]])", written):
            form = {"open_pattern": rf"\s*{re.escape(tags[1])}", "close": tags[2]}
            function = "{content}"
        elif tags := re.match(rf"(\S+){_SAMPLE.name}(\S+){arguments}", written):
            opening, ends = re.escape(tags[1]), "|".join(map(re.escape, stops))
            before_arguments = re.escape(tags[2]).replace(CALL["tool_calls"][0]["id"], r"\w+")
            form = {
                "open_pattern": rf"{opening}(?P<name>\S+?){before_arguments}",
                "close_pattern": f"(?={opening})|{ends}",
            }
            function = {"name": "{name}", "arguments": "{content}"}
        if not tags:
            return None
        # A turn starts after a question, or after a tool's result, where some templates write other text.
        answered = Chat([QUESTION, _CALL, RESULT], _TOOLS)
        prompts = {
            QUESTION["content"]: prompt,
            RESULT["content"]: self._renderer.text(answered, add_generation_prompt=True),
        }
        opening, closing = self._renderer.reasoning.opening.strip(), self._renderer.reasoning.closing.strip()
        anchors = sorted({text.rpartition(last)[2].partition(opening)[0] for last, text in prompts.items()})
        fields = {
            "reasoning_content": {"open": opening, "close_pattern": rf"{re.escape(closing)}\s*"},
            "tool_calls": {
                "repeats": True,
                **form,
                "content": "json",
                "transform": {"type": "function", "function": function},
            },
            "content": {"close": stops, "content_args": {"strip": False}},
        }
        return {"defaults": {"role": "assistant"}, "start_anchor": anchors, "fields": fields}
