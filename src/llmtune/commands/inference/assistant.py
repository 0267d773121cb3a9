"""Replies to one chat at a time, for `llmtune chat` and `llmtune.load`."""

import bisect
import functools
import logging
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

from llmtune.commands.inference.decoding import choose_decoding
from llmtune.commands.inference.model import Model
from llmtune.core.config.command_options import Request
from llmtune.core.config.types import parse_json
from llmtune.data.chat.responses import ResponseReader, Tools
from llmtune.data.chat.samples import QUESTION
from llmtune.data.examples import Context
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.schemas import read_tools
from llmtune.data.images.ids import has_images
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError, first_line
from llmtune.generation.generator import Generator
from llmtune.models.vision.inputs import vision_of
from llmtune.result import Reply

logger = logging.getLogger(__name__)


@dataclass
class _Stream:
    """Passes on what is new in a text that grows."""

    on_text: Callable[[str], None] | None
    text: str = ""

    def show(self, text: str) -> None:
        # An unfinished character may have blanked out the bytes before it.
        new = text[len(self.text) :] if text.startswith(self.text) else ""
        self.text += new
        if self.on_text:
            self.on_text(new)


class Assistant:
    def __init__(self, request: Request, model: Model) -> None:
        model.require_language_model("a chat")
        self._model, self._seeds, self._longest = model, random.Random(request.seed), model.longest
        self._preprocessor, decoding = model.use_template(), choose_decoding(request, model.source.generation)
        self._renderer = self._preprocessor.renderer
        self._reader = ResponseReader(self._preprocessor.renderer)
        self.tools, model.summary["decoding"] = open_tools(request.tools), str(decoding)
        self._contexts = _open_context(request, model)
        # The template may refuse the system prompt or the tools, which should show before the weights load.
        self._prompt_for(Chat([QUESTION], self.tools), 0)
        self._generator = Generator(model.load().model, self._renderer.stops, decoding, 1, self._longest)

    def reply(
        self,
        chat: Chat,
        request: Request,
        seed: int | None = None,
        on_text: Callable[[str], None] | None = None,
        on_reasoning: Callable[[str], None] | None = None,
        on_dropped: Callable[[int], None] | None = None,
    ) -> Reply:
        """Calls `on_text` after each token with the answer's new text, which may be empty.

        `on_dropped` first gets the number of exchanges that the prompt has no room for.
        """
        self._generator.decoding = decoding = choose_decoding(request, self._model.source.generation)
        prompt, dropped = self._prompt_for(chat, decoding.max_new_tokens)
        if on_dropped:
            on_dropped(dropped)
        ids, answer, reasoning = list[int](), _Stream(on_text), _Stream(on_reasoning)
        if has_images(prompt) and not vision_of((model := self._generator.model).paths):
            self._generator = replace(self._generator, model=self._model.wrap(model.lm, with_images=True))

        def on_token(token: int) -> None:
            ids.append(token)
            so_far = self._reader.text_so_far(prompt, ids, chat.tools)
            reasoning.show(so_far.reasoning or "")
            answer.show(so_far)

        noise = (self._seeds if seed is None else random.Random(seed)).getrandbits(63)
        [completion] = self._generator.generate(
            [prompt], [noise], self._model.budget, on_token if on_text else None, contexts=self._contexts
        )
        reply = self._reader.read(prompt, completion, chat.tools, parses=bool(chat.tools))
        if reply.reasoning and not reply.startswith(
            answer.text
        ):  # reasoning without an opening tag came first
            answer.text = ""
        answer.show(reply)
        if not reply.stopped:
            logger.warning(
                "The completion was cut off after %d tokens. See --max_new_tokens.", len(completion)
            )
        return reply

    def _prompt_for(self, chat: Chat, completion_tokens: int) -> tuple[list[int], int]:
        """Returns the prompt, and how many of the oldest exchanges it drops to leave room for the reply."""
        if chat.tools:
            self._reader.require("A chat with tools")
        limit, messages = self._longest, chat.messages
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]

        @functools.cache
        def without_first(exchanges: int) -> tuple[list[int], Report]:
            recent, report = (
                chat.of(messages[: starts[0]] + messages[starts[exchanges] :]),
                Report(name="chat"),
            )
            shaped = self._preprocessor.preprocess(recent, Record("chat", {}, {}), report, is_prompt=True)
            if not shaped:
                raise UsageError("No question fits in --max_source_length.")
            return self._renderer.prompt(shaped), report

        def fits_without(exchanges: int) -> bool:
            return len(without_first(exchanges)[0]) <= limit - min(completion_tokens, limit // 2)

        dropped = 0 if fits_without(0) else bisect.bisect_left(range(len(starts) - 1), True, key=fits_without)
        ids, report = without_first(dropped)
        if len(ids) >= limit:
            raise UsageError(f"The prompt has {len(ids):,} tokens, and there is room for {limit - 1:,}.")
        if dropped:
            logger.warning("To fit in %d tokens, the first %d exchanges are left out.", limit, dropped)
        for note in report.notes:
            logger.warning("Messages %s.", note)
        return ids, dropped


def _open_context(request: Request, model: Model) -> list[Context]:
    if not (contexts := model.source.contexts):
        request.refuse(["context"], f"on {model.name}, which has no hypernetwork")
        return []
    if not request.context:
        raise UsageError(
            f"{model.name} is a hypernetwork. Give the document to talk about as --context FILE."
        )
    return [contexts.read_file(request.context)]


def open_tools(spec: Any) -> Tools:
    """Takes JSON schemas, as objects, as text or in a file, and Python functions that have docstrings."""
    if spec is None:
        return None
    try:
        if isinstance(spec, str | os.PathLike):
            is_inline = str(spec).lstrip().startswith(("[", "{"))
            spec = parse_json(str(spec) if is_inline else Path(spec).read_text(encoding="utf-8-sig"))
        tools = spec.get("tools", [spec]) if isinstance(spec, dict) else spec
        schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:  # transformers has its own kinds for a function that it cannot describe
        raise UsageError(f"--tools cannot be read: {first_line(error)}") from None
    functions = (schema.get("function", schema) if isinstance(schema, dict) else None for schema in schemas)
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        raise UsageError("--tools must be a list of JSON schemas, each with a name.")
    return read_tools(schemas) or None
