"""Writes Ollama's Modelfile, with the chat template translated into Go's language.

Ollama reads a GGUF file's own Jinja only from version 0.30 on, and never beside a `PARSER`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path

import jinja2
from transformers import GenerationConfig

from llmtune.commands.export.gguf.layout import SYSTEM, TOOLS, Layout
from llmtune.data.chat.applying import prints_date
from llmtune.data.chat.instructions import instructions_of
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.chat.tokenizing import opening_ids

FILE = "Modelfile"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_UNSAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1}  # where Ollama's defaults differ from transformers'
_DEFAULT_CONTEXT = 4096  # Ollama's
# Ollama's parsers by what a call holds, for a prompt that opens the reasoning and for one that does not.
_PARSERS = {
    "<function=": ("qwen3.5", "qwen3-coder"),
    "<arg_key>": ("glm-4.7", "glm-ocr"),
    "<|tool_call_start|>": ("lfm2-thinking", "lfm2"),
    "<|channel|>": ("harmony", "harmony"),
    "[ARGS]": ("ministral", "ministral"),
}
_JSON_CALL = re.compile(r"(<[^<>]+>|\[\w+\]|^)\s*\[?\s*(?=\{\s*.name.:)")  # which needs no parser
_WITH_RENDERER = ("gemma4_text", "nemotron_h")  # for which Ollama ignores any template


class Modelfile:
    def __init__(self, renderer: ChatRenderer, model_type: str) -> None:
        self._renderer, self._model_type = renderer, model_type
        self._call = ResponseReader(renderer).written_call or ""
        self._parsers = next((names for text, names in _PARSERS.items() if text in self._call), None)
        self._json_call = _JSON_CALL.search(self._call)
        self._layout = Layout(renderer, with_calls=bool(self._parsers or self._json_call))
        self._is_opened = renderer.reasoning.opens(self._layout.between["user>reply"])
        # Ollama turns thinking on by default in any model that can think.
        self._never_thinks = bool((switch := renderer.reasoning.switch) and switch.is_off_by_default)
        # llama.cpp and Ollama add this token by themselves, if the GGUF file says so.
        self._bos = renderer.tokenizer.decode(opening_ids(renderer.tokenizer))
        self.adds_bos = bool(self._bos) and self._layout.openings["//"].startswith(self._bos)
        self.adds_bos &= model_type != "gemma4_text"  # whose renderer writes it

    @property
    def limits(self) -> list[str]:
        """Says in which ways Ollama's prompts differ from the run's."""
        if self._model_type in _WITH_RENDERER:
            limits = ["Ollama lays out this architecture's chats itself, and ignores the run's template."]
            thinks_anyway = self._never_thinks and self._model_type == "nemotron_h"
            return limits + ["Send it think: false, as the run was tuned."] * thinks_anyway
        limits = ["It lays out some longer chats otherwise than in training."] * self._layout.differs
        if self._call and not self._layout.listing:
            limits.append("Its tools need Ollama 0.30 or later, or llama-server.")
        return limits

    def text(self, gguf: str, generation: GenerationConfig, cutoff_len: int) -> str:
        tokenizer = self._renderer.tokenizer
        lines = [f"FROM ./{gguf}", *self._format()]
        # The template has the system prompt too, so one that a Modelfile cannot quote is not lost.
        if (system := instructions_of(tokenizer).get("system_prompt")) and _can_quote(system):
            lines.append(f'SYSTEM """{system}"""')
        stops = (tokenizer.decode([token]) for token in sorted(self._renderer.stops))
        lines += [
            f'PARAMETER stop "{stop}"'
            for stop in stops
            if stop.strip() and _can_quote(stop) and "\n" not in stop
        ]
        sampling = {
            name: value for name in _SAMPLING if (value := getattr(generation, name, None)) is not None
        }
        settings = _UNSAMPLED | sampling if generation.do_sample else {"temperature": 0}
        settings["repeat_penalty"] = 1
        settings |= {"num_ctx": cutoff_len} if cutoff_len > _DEFAULT_CONTEXT else {}
        return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items())]) + "\n"

    def _format(self) -> list[str]:
        """Returns the lines that say how a chat is written, and how a reply is read."""
        if self._model_type == "gemma4_text":
            is_large = "<channel|>" in self._layout.between["user>replyoff"]
            parser = "gemma4-no-thinking" if self._never_thinks else "gemma4"
            return [f"RENDERER gemma4-{'large' if is_large else 'small'}", f"PARSER {parser}"]
        if self._model_type in _WITH_RENDERER:
            return []
        lines = [f'TEMPLATE """{self._template()}"""']
        if self._layout.listing and self._parsers:
            lines.append(f"PARSER {self._parsers[not self._is_opened]}")
        return lines

    def _template(self) -> str:
        delimiters = ("<%", "%>", "<<", ">>", "<#", "#>")
        source = Path(__file__).with_name("ollama.go.jinja").read_text(encoding="utf-8")
        bos, reasoning = self._bos if self.adds_bos else "", self._renderer.reasoning
        thinks = reasoning.is_native and not self._never_thinks
        return jinja2.Template(source, *delimiters, trim_blocks=True).render(
            layout=self._layout,
            openings={key: text.removeprefix(bos) for key, text in self._layout.openings.items()},
            thinking_tags=thinks and (reasoning.opening.strip(), reasoning.closing.strip()),
            call_tag=self._layout.listing and self._json_call and self._json_call[1],
            grouped=_grouped,
            as_go=self._as_go,
        )

    def _as_go(self, text: str) -> str:
        actions = {SYSTEM: "$.System", TOOLS: 'template "tools" $'}
        if prints_date(self._renderer.tokenizer):
            actions[date.today().isoformat()] = "currentDate"
        parts = filter(None, re.split(f"({'|'.join(actions)})", text))
        return "".join(f"{{{{ {actions.get(part) or _literal(part)} }}}}" for part in parts)


def _grouped(texts: Mapping[str, str]) -> Iterable[tuple[str, list[str]]]:
    """Returns each text with all of its keys."""
    keys = defaultdict(list)
    for key, text in texts.items():
        keys[text].append(key)
    return [(text, its_keys) for text, its_keys in keys.items() if text]


def _literal(text: str) -> str:
    """Makes a string of Go. A Modelfile would lose the characters that do not print."""

    def escaped(character: str) -> str:
        if character in '\n\t\\"':
            return json.dumps(character)[1:-1]
        return character if character.isprintable() else f"\\U{ord(character):08x}"

    return f'"{"".join(map(escaped, text))}"'


def _can_quote(text: str) -> bool:
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()
