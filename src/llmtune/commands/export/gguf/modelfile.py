"""Writes Ollama's Modelfile. Ollama's templates are in Go's language, so the chat template is translated.

The translation is by behaviour: it renders short chats, and notes the text that goes between two roles.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from transformers import GenerationConfig

from llmtune.data.chat.instructions import instructions_of
from llmtune.data.chat.rendering import MARK, ChatRenderer
from llmtune.data.chat.tokenizing import opening_ids
from llmtune.data.formats.layouts import Chat
from llmtune.errors import UsageError

FILE = "Modelfile"
_START, _REPLY = "", "reply"  # stand-in roles, before the first message and after the last
_SHAPES = (["user"], ["user", "assistant", "user"], ["system", "user"])
_LONGER = ["user", "assistant", "user", "assistant", "user"]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_UNSAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1}  # where Ollama's defaults differ from transformers'
_DEFAULT_CONTEXT = 4096  # Ollama's


class Modelfile:
    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer, self._between = renderer, dict[tuple[str, str], str]()
        for roles in _SHAPES:
            if (texts := self._texts_around(roles)) is not None:
                self._between = (
                    dict(zip(itertools.pairwise([_START, *roles, _REPLY]), texts, strict=True))
                    | self._between
                )
        if (_START, "user") not in self._between:
            raise UsageError(
                "The chat template does not write a question once, so Ollama cannot be given it."
            )
        # Ollama cannot refuse a system message, as some templates do. It then opens the question.
        self._between.setdefault((_START, "system"), self._between[_START, "user"])
        self._between.setdefault(("system", "user"), "\n\n")
        # llama.cpp and Ollama add this token by themselves, if the GGUF file says so.
        self._bos = renderer.tokenizer.decode(opening_ids(renderer.tokenizer))
        self.adds_bos = bool(self._bos) and self._between[_START, "user"].startswith(self._bos)

    @property
    def differs(self) -> bool:
        """Tells whether Ollama would lay out a longer chat otherwise than the chat template does."""
        for roles in (_LONGER, ["system", *_LONGER]):
            steps = itertools.pairwise([_START, *roles, _REPLY])
            if (texts := self._texts_around(roles)) and texts != [self._between.get(step) for step in steps]:
                return True
        return False

    def text(self, gguf: str, generation: GenerationConfig, cutoff_len: int) -> str:
        tokenizer = self._renderer.tokenizer
        lines = [f"FROM ./{gguf}", f'TEMPLATE """{self._template()}"""']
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

    def _template(self) -> str:
        def branches(to_reply: bool) -> Iterator[str]:
            for (before, role), text in self._between.items():
                text = text.removeprefix(self._bos) if before == _START and self.adds_bos else text
                if (role == _REPLY) == to_reply and text:
                    test = (
                        f'eq $before "{before}"'
                        if to_reply
                        else f'and (eq $before "{before}") (eq .Role "{role}")'
                    )
                    yield f"{{{{- if {test} }}}}{{{{ {_as_go(text)} }}}}{{{{ end }}}}"

        body = [*branches(to_reply=False), "{{- .Content }}", "{{- $before = .Role }}"]
        return "\n".join(
            [
                '{{- $before := "" }}',
                "{{- range .Messages }}",
                *(f"  {line}" for line in body),
                "{{- end }}",
                *branches(to_reply=True),
            ]
        )

    def _texts_around(self, roles: Sequence[str]) -> list[str] | None:
        """Returns the template's text before each message and after the last, if it writes each in turn."""
        marks = [f"{MARK}{index}x" for index in range(len(roles))]
        chat = Chat([{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)])
        with suppress(UsageError):  # a template may refuse a system message
            parts = re.split(rf"({MARK}\d+x)", self._renderer.text(chat, add_generation_prompt=True))
            return parts[::2] if parts[1::2] == marks else None
        return None


def _as_go(text: str) -> str:
    """Makes a string literal that holds no quotation mark, so that it cannot end the Modelfile's quoting."""

    def escaped(character: str) -> str:
        if character in "\n\t\\":
            return json.dumps(character)[1:-1]
        return character if character.isprintable() and character != '"' else f"\\U{ord(character):08x}"

    return f'"{"".join(map(escaped, text))}"'


def _can_quote(text: str) -> bool:
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()
