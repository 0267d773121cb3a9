"""Tokenizes rendered chats, and finds each completion in them.

A completion is what the template adds to the prompt that a server would send. Nothing is looked for in the
user's text, so templates need no markers, and a message that quotes a marker does not move any label.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase

from llmtune.core import compat
from llmtune.data.chat.answers import AnswerReader
from llmtune.data.chat.applying import ChatTemplate, prints_date
from llmtune.data.chat.continuing import Continuer
from llmtune.data.chat.images import compare_with_processor
from llmtune.data.chat.reasoning import ReasoningFormat
from llmtune.data.chat.samples import CALL, COMPLETION, MARK, QUESTION, RESULT, TOOL
from llmtune.data.chat.tokenizing import (
    PieceTokenizer,
    Splitter,
    clip,
    decode_continuation,
    encode,
    encode_continuation,
)
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import images_in
from llmtune.data.formats.messages import Message
from llmtune.data.images.reader import ImageReader
from llmtune.errors import UsageError

_SPACES_AFTER_END = 3  # tokens, which a template may write after a call's end token but not an answer's


@dataclass(frozen=True)
class Turn:
    prompt: list[int]  # exactly what a server sends
    completion: list[int]  # what the model must produce, up to and with its end token
    trailer: list[int]  # what the template writes after the end token
    text: str  # the chat through this completion
    drops_reasoning: bool  # because the prompt leaves no room for it
    has_empty_block: bool  # the prompt opens a block, and the message has no reasoning
    loss_mask: list[bool] | None = None  # of the completion, if not all of it is trained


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
        self._template = ChatTemplate(tokenizer, self._today)
        self._model_stops, self.template = model_stops, self._template.source
        self.sample = self.text(Chat([QUESTION, COMPLETION]))
        if MARK not in self.sample:
            raise UsageError("The chat template does not write the assistant's message. Check --template.")
        self.end_id, self._trailer = self._find_end(self.sample.rpartition(MARK)[2])
        self.stops = {self.end_id, *model_stops}
        if split_special:  # only now, when the tokenizer has its end token
            self._splitter = Splitter(tokenizer)
            self.tokenizer = self._template.tokenizer = self._splitter.tokenizer
            self._template.defuse = self._splitter.defuse
        if PieceTokenizer.suits(self.tokenizer):
            self._pieces = PieceTokenizer(self.tokenizer)
        self._end_texts = list(filter(None, (tokenizer.decode([self.end_id]), tokenizer.eos_token)))

    def text(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        return self._template.text(chat, add_generation_prompt, bool(self._pieces) and not self._splitter)

    def ids(self, chat: Chat, add_generation_prompt: bool = False, limit: int | None = None) -> list[int]:
        """Tokenizes a chat. With a `limit`, only that many ids are sure to be right: see `clip`."""
        return self._ids(self.text(chat, add_generation_prompt), chat, add_generation_prompt, limit)

    def prompt(self, chat: Chat, limit: int | None = None) -> list[int]:
        """Tokenizes a prompt. An assistant's message at its end is the start of the completion."""
        if chat.messages[-1]["role"] != "assistant":
            return self.ids(chat, add_generation_prompt=True, limit=limit)
        text = self._template.apply(chat, False, continue_final_message=True, tokenize=False)
        return self._ids(text, chat, False, limit, continue_final_message=True)

    def turn(self, chat: Chat, index: int, limit: int | None = None) -> Turn:
        """Renders message `index` as the last of its chat, which it is while it is generated."""
        before = chat.of(chat.messages[:index])
        message = self.without_end_token(chat.messages[index])
        through = chat.of([*before.messages, message])
        prompt_text, text = self.text(before, add_generation_prompt=True), self.text(through)
        prompt = self._ids(prompt_text, before, True, limit)
        if "untrained" in message and limit and len(prompt) < limit:
            limit = None  # the marked parts are looked for in the whole completion
        style = self.reasoning
        continuer = Continuer(self.text, style, self._template.defuse or str)
        added = continuer.text(before, prompt_text, message, text)
        ids = self._ids(text, through, False, limit) if prompt_text + added == text else []
        # Tokens may merge across the boundary.
        is_continued = bool(ids) and ids[: len(prompt)] == prompt
        completion = ids[len(prompt) :] if is_continued else encode_continuation(self.tokenizer, added, limit)
        has_reasoning = style.is_native and style.has_reasoning(message)
        return Turn(
            prompt,
            *self._split_end(completion, message),
            text=prompt_text + added,
            drops_reasoning=has_reasoning and style.closes(prompt_text),
            has_empty_block=style.is_native and style.opens(prompt_text) and not has_reasoning,
        )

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
        """Returns message `index` as the text that a model should generate after its reasoning."""
        message = self.reasoning.removed(self.without_end_token(chat.messages[index]))
        if "tool_calls" not in message:
            return message["content"]
        turn = self.turn(chat.of([*chat.messages[:index], message]), index)
        text = self.completion_text(turn.prompt, turn.completion)
        return re.sub(rf"\A{self.reasoning.empty_block}\s*", "", text)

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

    @property
    def reasoning(self) -> ReasoningFormat:
        return self._template.reasoning

    @functools.cached_property
    def answers(self) -> AnswerReader:
        options = self.reasoning.switch.options(True) if self.reasoning.switch else {}
        turn = self.turn(Chat([QUESTION, COMPLETION], None, options), 1)
        sample = decode_continuation(self.tokenizer, turn.prompt, turn.completion[:-1], keeps_special=True)
        return AnswerReader(self.tokenizer, self.stops, self.reasoning, sample)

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
        return self._template.apply(
            chat, add_generation_prompt, return_dict=False, tokenizer_kwargs={"verbose": False}, **options
        )

    def _tokenize(self, text: str) -> list[int]:
        return self._pieces.encode(text) if self._pieces else encode(self.tokenizer, text)

    def _with_images(self, text: str, files: list[str]) -> list[int]:
        images = self.require_images()
        ids = images.encode(text, files, self._tokenize)
        if files and (several := len(files) > 1) not in self._compared:
            self._compared.add(several)
            compare_with_processor(images, files[:2], self._template.sources[0], self.prompt)
        return ids

    def _split_end(self, ids: list[int], message: Message) -> tuple[list[int], list[int]]:
        """Splits the ids just after the message's end token, which is added if it is missing."""
        trailer = self._trailer if self._trailer and ids[-len(self._trailer) :] == self._trailer else []
        ids = ids[: len(ids) - len(trailer)]
        for end in range(len(ids), max(len(ids) - _SPACES_AFTER_END, 0), -1):
            if ids[end - 1] in self.stops and (end == len(ids) or self.tokenizer.decode(ids[end:]).isspace()):
                return ids[:end], ids[end:] + trailer
        return [*ids, self._call_end_id if "tool_calls" in message else self.end_id], []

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
