"""Defines what `llmtune.load` returns."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from llmtune.commands.inference.assistant import Assistant, open_tools
from llmtune.commands.inference.decoding import OF_SAMPLING
from llmtune.commands.inference.model import BASE, Model
from llmtune.commands.inference.scoring import Scoring
from llmtune.core import console
from llmtune.core.config.command_options import DecodingOptions
from llmtune.core.config.parse import known_settings
from llmtune.core.config.requests import parse_request
from llmtune.data.encoders.prompts import read_prompt
from llmtune.errors import UsageError
from llmtune.result import Reply, ToolCall

TextOrChat = str | Sequence[dict[str, Any]]  # a user's message, or a whole chat
ReplyStream = Generator[str | ToolCall, None, Reply]


class LoadedModel:
    """A model in memory, which reads its inputs as it was trained to. It keeps no history."""

    def __init__(self, settings: Mapping[str, Any], base: bool = False) -> None:
        self._settings, self._lock = settings, threading.Lock()
        request = parse_request("load", settings)
        self._model = model = Model.open(request).other(BASE) if base else Model.open(request)
        with model.running():
            self._assistant = None if model.source.gives_scores else Assistant(request, model)
            self._scoring = Scoring(request, model).load() if model.source.gives_scores else None

    def chat(self, prompt: TextOrChat, tools: Any = None, **decoding: Any) -> Reply:
        """Returns the reply, which is a string that also has the model's `tool_calls`.

        `decoding` takes the flags of `llmtune chat`, such as `temperature` and `max_new_tokens`.
        """
        with console.showing_notices():
            return self.prepare(prompt, tools, decoding)()

    def stream(self, prompt: TextOrChat, tools: Any = None, **decoding: Any) -> ReplyStream:
        """Yields the text piece by piece, then any tool calls, and returns the `Reply`. Closing stops it."""
        return _streamed(self.prepare(prompt, tools, decoding))

    def score(self, prompt: TextOrChat, completion: str | None = None) -> float:
        """Returns a reward model's score for a completion, or for a chat that ends in one."""
        if not self._scoring:
            raise UsageError(f"{self._model.name} is no reward model, so it gives no scores.")
        if completion is not None:
            fields: dict[str, Any] = {
                "messages": [*_as_messages(prompt), {"role": "assistant", "content": completion}]
            }
        else:
            fields = {"text": prompt} if isinstance(prompt, str) else {"messages": _as_messages(prompt)}
        with console.showing_notices(), self._running():
            return self._scoring.score(fields)

    def __repr__(self) -> str:
        return f"LoadedModel({self._model.name!r})"

    def prepare(self, prompt: TextOrChat, tools: Any, decoding: Mapping[str, Any]) -> Callable[..., Reply]:
        """Checks the arguments. Returns a function that generates, with `Assistant.reply`'s callbacks."""
        self._model.require_language_model("a chat")
        assistant = self._assistant
        assert assistant is not None
        overrides = known_settings(decoding, DecodingOptions.model_fields)
        is_greedy = overrides.get("temperature") == 0 or overrides.get("do_sample") is False
        defaults = {
            name: value
            for name, value in self._settings.items()
            if not (is_greedy and name in ("do_sample", *OF_SAMPLING))
        }
        request = parse_request("load", defaults | overrides)
        fields = {
            "prompt": _as_messages(prompt),
            "tools": (assistant.tools if tools is None else open_tools(tools)) or [],
        }
        chat, _ = read_prompt(fields, may_prefill=True)

        def generate(*callbacks: Callable[[Any], None]) -> Reply:
            seed = request.seed if "seed" in overrides else None
            with self._running():
                return assistant.reply(chat, request, seed, *callbacks)

        return generate

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, self._model.advising():  # a pass changes the model's methods while it lasts
            yield


def _as_messages(prompt: TextOrChat) -> list[Any]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list | tuple) and all(isinstance(message, dict) for message in prompt)):
        raise UsageError(
            "The prompt must be a text or a list of messages. For many prompts, give llmtune.predict "
            "dataset=[{'prompt': ...}, ...]."
        )
    return list(prompt)


def _streamed(generate: Callable[[Callable[[str], None]], Reply]) -> ReplyStream:
    pieces, is_closed = queue.SimpleQueue[str | None](), threading.Event()

    def on_text(text: str) -> None:
        if is_closed.is_set():
            raise CancelledError
        pieces.put(text)

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(generate, on_text)
        reply.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from filter(None, iter(pieces.get, None))
        finally:
            is_closed.set()
    yield from reply.result().tool_calls
    return reply.result()
