"""Renders chats with the tokenizer's template, and finds each completion in the result.

A completion is what the template adds to the prompt that a server would send. Nothing is looked for in the
user's text, so templates need no markers, and a message that quotes a marker does not move any label.
"""

import functools
import inspect
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase

from llmtune.core import compat
from llmtune.data.chat.reasoning import has_reasoning, split_reasoning
from llmtune.data.chat.tokenizing import (
    PieceTokenizer,
    Splitter,
    clip,
    decode_continuation,
    encode,
    encode_continuation,
)
from llmtune.data.examples import shared_length
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import IMAGE, as_parts, images_in
from llmtune.data.formats.messages import REASONING_FIELDS, Message
from llmtune.data.formats.unknown import mentions
from llmtune.data.images.ids import with_placeholder
from llmtune.data.images.reader import ImageReader
from llmtune.errors import UsageError, first_line

# Stand-ins that show how a template treats a message.
MARK = "Zq7mark"
QUESTION: Message = {"role": "user", "content": "Hello"}
COMPLETION: Message = {"role": "assistant", "content": MARK}
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}},
}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}],
}
RESULT: Message = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": "Seen"}
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPEN_REASONING = re.compile(r"[<\[][|\w:]*(think|thought|reason)[|\w]*[>\]]\s*\Z", re.IGNORECASE)
_NO_OPTIONS = {
    "messages",
    "bos_token",
    "eos_token",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
} - {"documents"}


def is_option(template: str, name: str) -> bool:
    return name not in _NO_OPTIONS and mentions(template, name)


def prints_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def _dated(template: str, today: date) -> str:
    """Writes a fixed date into the template, because transformers would read the clock at each call."""
    return _CLOCK.sub(lambda call: repr(today.strftime(call[2])), template)


@dataclass(frozen=True)
class Turn:
    prompt: list[int]  # exactly what a server sends
    completion: list[int]  # what the model must produce, up to and with its end token
    trailer: list[int]  # what the template writes after the end token
    text: str  # the chat through this completion
    loss_mask: list[bool] | None = None  # of the completion, if not all of it is trained


@dataclass(frozen=True)
class Reasoning:
    """Says what a template does with reasoning."""

    is_opened: bool  # a server's prompt leaves the model inside a reasoning block
    field: str | None  # of a message, that the template writes
    is_stripped: bool  # from every completion, although the model is prompted to write it


class ChatRenderer:
    """Renders and tokenizes chats. `model_stops` are the tokens that the model stops on before training."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model_stops: Collection[int],
        split_special: bool = False,
        today: date | None = None,
        images: ImageReader | None = None,
    ) -> None:
        self.tokenizer, self.images = tokenizer, images
        self._compared: set[bool] = set()  # with the processor: a chat with one image, and one with several
        self._splitter: Splitter | None = None
        self._pieces: PieceTokenizer | None = None
        self._today = today or date.today()
        self._templates = [
            _dated(tokenizer.get_chat_template(tools=tools), self._today) for tools in (None, [TOOL])
        ]
        self._variables = {**tokenizer.special_tokens_map, "tools": None, "documents": None}
        self._model_stops, self.template = model_stops, "".join(self._templates)
        self._reasoning: dict[str, Reasoning] = {}
        self._takes_only_parts = False
        if not self._writes_texts():  # some templates of multimodal models take no plain text
            self._takes_only_parts = True
            self._takes_only_parts = self._writes_texts()
        self.sample = self.text(Chat([QUESTION, COMPLETION]))
        if MARK not in self.sample:
            raise UsageError("The chat template does not write the assistant's message. Check --template.")
        self.end_id, self._trailer = self._find_end(self.sample.rpartition(MARK)[2])
        self.stops = {self.end_id, *model_stops}
        if split_special:  # only now, when the tokenizer has its end token
            self._splitter = Splitter(tokenizer)
            self.tokenizer = self._splitter.tokenizer
        if PieceTokenizer.suits(self.tokenizer):
            self._pieces = PieceTokenizer(self.tokenizer)
        self._end_texts = list(filter(None, (tokenizer.decode([self.end_id]), tokenizer.eos_token)))

    def text(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        is_bare = not (chat.tools or chat.options) and all(len(message) == 2 for message in chat.messages)
        if self._pieces and not (self._splitter or self._takes_only_parts) and is_bare and chat.messages:
            # With only roles and texts, skipping transformers' conversions halves the time.
            with suppress(Exception):  # the call below reports the error
                return compat.compile_template(self._templates[0]).render(
                    messages=chat.messages, add_generation_prompt=add_generation_prompt, **self._variables
                )
        return self._apply(chat, add_generation_prompt, tokenize=False)

    def ids(self, chat: Chat, add_generation_prompt: bool = False, limit: int | None = None) -> list[int]:
        """Tokenizes a chat. With a `limit`, only that many ids are sure to be right: see `clip`."""
        return self._ids(self.text(chat, add_generation_prompt), chat, add_generation_prompt, limit)

    def prompt(self, chat: Chat, limit: int | None = None) -> list[int]:
        """Tokenizes a prompt. An assistant's message at its end is the start of the completion."""
        if chat.messages[-1]["role"] != "assistant":
            return self.ids(chat, add_generation_prompt=True, limit=limit)
        text = self._apply(chat, False, continue_final_message=True, tokenize=False)
        return self._ids(text, chat, False, limit, continue_final_message=True)

    def turn(self, chat: Chat, index: int, limit: int | None = None) -> Turn:
        """Renders message `index` as the last of its chat, which it is while it is generated."""
        before = chat.of(chat.messages[:index])
        message = self.without_end_token(chat.messages[index])
        through = chat.of([*before.messages, message])
        prompt, text = self.ids(before, add_generation_prompt=True, limit=limit), self.text(through)
        if "untrained" in message and limit and len(prompt) < limit:
            limit = None  # the marked parts are looked for in the whole completion
        if has_reasoning(message) and self.reasoning(chat.options).is_stripped:
            added = self._with_reasoning(before, message)
            completion, text = encode_continuation(self.tokenizer, added, limit), text + added
        elif (ids := self._ids(text, through, False, limit))[: len(prompt)] == prompt:
            completion = ids[len(prompt) :]
        else:
            completion = encode_continuation(self.tokenizer, self._added_text(before, through), limit)
        return Turn(prompt, *self._split_end(completion, message), text)

    def ended(self, chat: Chat, limit: int | None = None) -> list[int]:
        """Tokenizes a chat that ends in a completion. It adds an end token if the template writes none."""
        message = self.without_end_token(chat.messages[-1])
        ids = self.ids(chat.of([*chat.messages[:-1], message]), limit=limit)
        ids, trailer = self._split_end(ids, message)
        return ids + trailer

    @property
    def closing(self) -> list[int]:
        """Returns the ids that `ended` adds to the template's own."""
        chat = Chat([QUESTION, COMPLETION])
        return [] if self.ended(chat) == self.ids(chat) else [self.end_id]

    def completion_text(self, prompt: list[int], ids: list[int]) -> str:
        """Decodes generated ids, without the token that stopped them."""
        return decode_continuation(self.tokenizer, prompt, ids[:-1] if self.has_stopped(ids) else ids)

    def reference(self, chat: Chat, index: int) -> str:
        """Returns message `index` as the text that a model should generate."""
        if "tool_calls" not in chat.messages[index]:
            return self.without_end_token(chat.messages[index])["content"]
        turn = self.turn(chat, index)
        return self.completion_text(turn.prompt, turn.completion)

    def has_stopped(self, completion: list[int]) -> bool:
        return bool(completion) and completion[-1] in self.stops

    @property
    def is_plain(self) -> bool:
        """Tells whether a completion simply continues the prompt's text."""
        return QUESTION["content"] + MARK in self.sample

    @functools.cached_property
    def handover(self) -> str:
        """Returns the text between a question and its completion."""
        return (
            self.text(Chat([QUESTION]), add_generation_prompt=True).rpartition(QUESTION["content"])[2].strip()
        )

    def reasoning(self, options: Mapping[str, Any]) -> Reasoning:
        if (key := json.dumps(options, default=str) if options else "") not in self._reasoning:

            def writes(**fields: str) -> bool:
                with suppress(UsageError):
                    return MARK in self.text(
                        Chat(
                            [QUESTION, {"role": "assistant", "content": "Yes", **fields}], None, dict(options)
                        )
                    )
                return False

            prompt = self.text(Chat([QUESTION], None, dict(options)), add_generation_prompt=True)
            field = next((name for name in REASONING_FIELDS if writes(**{name: MARK})), None)
            is_stripped = not (
                field or "</think>" in prompt or writes(content=f"<think>\n{MARK}\n</think>\n\nYes")
            )
            self._reasoning[key] = Reasoning(bool(_OPEN_REASONING.search(prompt)), field, is_stripped)
        return self._reasoning[key]

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the settings that go into the cache's key."""
        return {
            "end": self.end_id,
            "stops": sorted(self.stops),
            "today": str(self._today) if prints_date(self.tokenizer) else None,
            "split": bool(self._splitter),
            "images": self.images and self.images.settings,
        }

    def control_ids(self) -> list[int]:
        """Returns the special tokens that the template itself writes."""
        written = {*self.ids(Chat([QUESTION, COMPLETION, QUESTION]), add_generation_prompt=True), self.end_id}
        return sorted(written & self.tokenizer.added_tokens_decoder.keys())

    def require_images(self) -> ImageReader:
        if not self.images:
            raise UsageError(f"the chat has an image, and {self.tokenizer.name_or_path} reads only text.")
        return self.images

    def _writes_texts(self) -> bool:
        with suppress(UsageError):
            text = self.text(Chat([QUESTION, COMPLETION]))
            return MARK in text and QUESTION["content"] in text
        return False

    def _ids(
        self, text: str, chat: Chat, add_generation_prompt: bool, limit: int | None, **options: Any
    ) -> list[int]:
        """Tokenizes `text`, which is the chat as it was rendered with these options."""
        start = clip(text, limit, self._tokenize)
        if files := images_in(chat.messages):
            clipped_images = text.count(token := self.require_images().token) - start.count(token)
            return self._with_images(start, files[: len(files) - clipped_images])
        if self._pieces or (start != text and not compat.sanitizes_control_tokens(self.tokenizer)):
            return self._tokenize(start)
        return self._apply(
            chat, add_generation_prompt, return_dict=False, tokenizer_kwargs={"verbose": False}, **options
        )

    def _tokenize(self, text: str) -> list[int]:
        return self._pieces.encode(text) if self._pieces else encode(self.tokenizer, text)

    def _with_images(self, text: str, files: list[str]) -> list[int]:
        ids = self.require_images().encode(text, files, self._tokenize)
        if files and (several := len(files) > 1) not in self._compared:
            self._compared.add(several)
            self._compare_with_processor(files[:2])
        return ids

    def _compare_with_processor(self, files: list[str]) -> None:
        """The processor is asked only once for each size of image, which must lead to the same ids."""
        images, question = self.require_images(), QUESTION | {"content": f"{IMAGE}{MARK}" * len(files)}
        opened = [images.open(images.key_of(file)) for file in files]
        [wanted] = images.processor.apply_chat_template(
            [as_parts(question | {"images": opened})],
            self._templates[0],
            add_generation_prompt=True,
            tokenize=True,
        )
        found = self.ids(Chat([question | {"images": files}]), add_generation_prompt=True)
        if with_placeholder(found, images.placeholder) != list(map(int, wanted)):
            images.refusal = "llmtune cannot tokenize images as this model's processor does. Tune it on text."
            raise UsageError(images.refusal)

    def _apply(self, chat: Chat, add_generation_prompt: bool, **options: Any) -> Any:
        chat = chat.of([as_parts(message, self._takes_only_parts) for message in chat.messages])
        if self._splitter:
            chat = Chat(*map(self._splitter.defuse, (chat.messages, chat.tools, chat.options)))
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=add_generation_prompt,
                chat_template=self._templates[bool(chat.tools)],
                **{name: value for name, value in chat.options.items() if is_option(self.template, name)},
                **options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UsageError(f"the chat template failed: {first_line(error)}") from None

    def _split_end(self, ids: list[int], message: Message) -> tuple[list[int], list[int]]:
        """Splits the ids just after the message's end token, which is added if it is missing."""
        trailer = self._trailer if self._trailer and ids[-len(self._trailer) :] == self._trailer else []
        ids = ids[: len(ids) - len(trailer)]
        if ids and ids[-1] in self.stops:
            return ids, trailer
        return [*ids, self._call_end_id if "tool_calls" in message else self.end_id], []

    def _with_reasoning(self, before: Chat, message: Message) -> str:
        """Writes a completion's reasoning where the model generates it, since the template strips it."""
        thought, gap, answer = split_reasoning(message)
        prompt = self.text(before, add_generation_prompt=True)
        if not _OPEN_REASONING.search(prompt):
            thought = f"<think>{thought}"
        elif prompt[-1].isspace():
            thought = thought.lstrip()
        thought = self._splitter.defuse(thought) if self._splitter else thought
        return f"{thought}</think>{gap}" + self._added_text(
            before, before.of([*before.messages, message | {"content": answer}])
        )

    def _added_text(self, before: Chat, through: Chat) -> str:
        prompt, full_text = self.text(before, add_generation_prompt=True), self.text(through)
        if full_text.startswith(prompt):
            return full_text[len(prompt) :]  # only the tokens merged across the boundary
        # The template rewrites the context once a completion follows. Of two other completions that start
        # differently, at least one departs from the real one exactly where that begins.
        others = (before.of([*before.messages, {**COMPLETION, "content": text}]) for text in "AB")
        return full_text[min(shared_length(full_text, self.text(other)) for other in others) :]

    def without_end_token(self, message: Message) -> Message:
        for token in self._end_texts:
            if message["content"].rstrip().endswith(token):
                return {**message, "content": message["content"].rstrip().removesuffix(token)}
        return message

    def _find_end(self, closing: str) -> tuple[int, list[int]]:
        """Finds the end token, and the ids after it, in the text that follows a completion."""
        ids = encode_continuation(self.tokenizer, closing)
        for candidates in (self._model_stops, self.tokenizer.added_tokens_decoder):
            for index, token in enumerate(ids):
                if token in candidates and self.tokenizer.decode([token]).strip():
                    return token, ids[index + 1 :]
        if marker := re.match(r"\s*(<[^<>\s]+>)", closing):
            # Generation stops on one token, and this vocabulary would spell the marker in several.
            self.tokenizer.add_tokens([AddedToken(marker[1], special=True, normalized=False)])
            trailer = encode_continuation(self.tokenizer, closing[marker.end() :])
            return self.tokenizer.convert_tokens_to_ids(marker[1]), trailer

        # Some templates (GLM's) close no turn: the model stops by opening the next one.
        following = self.text(Chat([QUESTION, COMPLETION, QUESTION])).rpartition(MARK)[2]
        for token in encode_continuation(self.tokenizer, following)[len(ids) : len(ids) + 1]:
            if token in self._model_stops:
                return token, []
        if self.tokenizer.eos_token_id is None:
            raise UsageError("Neither the chat template nor the tokenizer has a token to end a completion.")
        return self.tokenizer.eos_token_id, []

    @functools.cached_property
    def _call_end_id(self) -> int:
        """Returns the token that ends a tool call: the result's first token, if the model stops on that."""
        called = self.ids(Chat([QUESTION, CALL], [TOOL]))
        following = self.ids(Chat([QUESTION, CALL, RESULT], [TOOL]))[len(called) : len(called) + 1]
        return next((token for token in following if token in self.stops), self.end_id)
