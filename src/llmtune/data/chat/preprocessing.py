"""Prepares a record's chat for tokenizing, and refuses parts that the template would silently leave out."""

import bisect
import functools
import itertools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from llmtune.core.config.data_options import ChatConfig
from llmtune.data.chat.applying import is_option, prints_date
from llmtune.data.chat.instructions import (
    instructed,
    instructions_of,
    set_instructions,
    uninstructed,
    warn_of_secrets,
)
from llmtune.data.chat.reasoning import REASONING
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.samples import MARK
from llmtune.data.chat.templates import apply_template_options, set_template_defaults
from llmtune.data.chat.tokenizing import any_of
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.media import IMAGE, images_in, with_images, without_marks
from llmtune.data.formats.messages import REASONING_FIELDS, Message
from llmtune.data.formats.unknown import unknown_keys
from llmtune.data.formats.values import as_text
from llmtune.data.images.reader import ImageReader
from llmtune.data.readers.records import Record, texts_in
from llmtune.data.report import Report, TooLong
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)

_SHAPES_KEPT, _CHARACTERS_SHOWN, _CHARACTERS_SOUGHT = 10_000, 80, 4000
_SHORTEST_HANDOVER = 4  # a shorter one could be in any text
_WORD = re.compile(r"\w+")
_TURNED_ON = "have reasoning, and so get thinking turned on, which this template has off by default"
THINKING_IS_OFF = "have reasoning that is left out, because thinking is set off; their answers are kept"


class TemplateSupport:
    """Renders each shape of exchange once, with a mark in place of every text, and looks for the marks.

    An exchange is a completion with the messages that lead up to it. Its shape counts together with those
    of the chat's first exchange and of the one before it, which may change how a template writes it.
    """

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        self._supported: set[tuple[object, ...]] = set()

    def check(self, chat: Chat) -> None:
        shapes = tuple(map(_shape, chat.messages))
        ends = [index + 1 for index in _indices_of("assistant", chat.messages[:-1]) if index] + [len(shapes)]
        setting, previous = (bool(chat.tools), str(chat.options), shapes[: ends[0]]), 0
        for start, end in itertools.pairwise([0, *ends]):
            shape, previous = (setting, shapes[previous:start], shapes[start:end]), start
            if shape in self._supported:
                continue
            if lost := self._find_lost(chat.of(chat.messages[:end]), start):
                raise UsageError(
                    f"the chat template leaves out {lost}, which this record has. "
                    "Use a template that writes them, such as --template chatml."
                )
            if len(self._supported) < _SHAPES_KEPT:
                self._supported.add(shape)

    def _find_lost(self, chat: Chat, start: int) -> str | None:
        """Names a part of the last exchange that the template drops. Those before `start` may go."""
        marks: dict[str, str] = {}  # each mark to look for -> what it stands for

        def mark(what: str, index: int) -> str:
            text = f"{MARK}{index}x{len(marks)}x"
            if index >= start:
                marks[text] = what
            return text

        function = {"description": "Looks.", "parameters": {"type": "object", "properties": {}}}
        tools = (
            [{"type": "function", "function": {"name": mark("tool definitions", 0), **function}}]
            if chat.tools
            else None
        )
        messages = [
            _marked(message, functools.partial(mark, index=index))
            for index, message in enumerate(chat.messages)
        ]
        is_prompt = messages[-1]["role"] != "assistant"
        rendered = self._renderer.text(Chat(messages, tools, chat.options), add_generation_prompt=is_prompt)
        return next((what for text, what in marks.items() if text not in rendered), None)


def is_written(content: str, text: str) -> bool:
    """Tells whether the template kept a message's words. It may trim them, and rewrite reasoning tags."""
    if content.strip() in text:
        return True
    # Each word takes a search of the text, so only a long message's two ends are looked for.
    words = _WORD.findall(f"{content[:_CHARACTERS_SOUGHT]} {content[-_CHARACTERS_SOUGHT:]}".casefold())
    text = text.casefold()
    return all(word in text or "think" in word for word in set(words))


def _shape(message: Message) -> tuple[object, ...]:
    return message["role"], bool(message["content"]), len(message.get("tool_calls", ()))


def _marked(message: Message, mark: Callable[[str], str]) -> Message:
    """Leaves out the reasoning, which the renderer writes if the template does not."""
    role = message["role"]
    marked = {key: value for key, value in without_marks(message).items() if key not in REASONING_FIELDS}
    if message["content"]:
        beside = " beside a tool call" if "tool_calls" in message else ""
        marked["content"] = mark("tool results" if role == "tool" else f"{role} messages{beside}")
    if role != "assistant":
        return marked
    if calls := message.get("tool_calls"):
        what = "several tool calls in one message" if len(calls) > 1 else "tool calls"
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": mark(what)}} for call in calls
        ]
    return marked


_FLAGS = ("system_prompt", "source_prefix", "max_source_length", "max_target_length", "drop_long_records")


def open_preprocessor(
    tokenizer: PreTrainedTokenizerBase,
    stops: Sequence[int],
    config: ChatConfig,
    first_record: Mapping[str, Any] | None = None,
    today: date | None = None,
    images: ImageReader | None = None,
) -> "ChatPreprocessor":
    """Installs the chat template on the tokenizer. If it prints a date, that is `today` by default."""
    warn_of_secrets(config)
    set_instructions(tokenizer, {})
    template = apply_template_options(tokenizer, config, first_record)
    if prints_date(tokenizer) and (day := config.template_date or today):
        config, template = config.replace(template_date=day), f"{template}, dated {day}"
    renderer = ChatRenderer(tokenizer, stops, config.split_special_tokens, config.template_date, images)
    # The renderer keeps the bare template. The preprocessor adds the same text to chats, for rewards to see.
    set_instructions(
        tokenizer, {"system_prompt": config.system_prompt, "source_prefix": config.source_prefix}
    )
    return ChatPreprocessor(
        renderer, config, f"{template}; completions end in {tokenizer.decode([renderer.end_id])}"
    )


def own_format(tokenizer: PreTrainedTokenizerBase, run: ChatConfig) -> ChatConfig:
    """Returns the chat settings of a teacher or a reward model. The `run` only says how to read the data."""
    settings = {
        "split_special_tokens": run.split_special_tokens,
        "template_date": run.template_date if prints_date(tokenizer) else None,
    }
    return ChatConfig.model_validate(settings | instructions_of(tokenizer))


def with_image_files(chat: Chat, record: Record, renderer: ChatRenderer) -> Chat:
    """Replaces each of the chat's images, however the record gives it, with the path of a file."""
    if not images_in(chat.messages):
        return chat
    store = renderer.require_images().store
    return chat.of(with_images(chat.messages, lambda image: str(store.file_for(image, record.folder))))


class ChatPreprocessor:
    """Applies the flags that change a chat, such as `--system_prompt`, before its renderer tokenizes it."""

    def __init__(self, renderer: ChatRenderer, config: ChatConfig, description: str = "") -> None:
        self.config, self.description = config, description
        self.renderer, self._support = renderer, TemplateSupport(renderer)
        self._system, self._prefix = config.system_prompt, config.source_prefix
        self._most_source, self.most_target = config.max_source_length, config.max_target_length
        self.settings: dict[str, Any] = {name: getattr(config, name) for name in _FLAGS} | renderer.settings
        special = (
            token.content for token in renderer.tokenizer.added_tokens_decoder.values() if token.special
        )
        self._control = any_of(special)
        self._read_as = "text" if config.split_special_tokens else "that token; see --split_special_tokens"

    @property
    def summary(self) -> dict[str, str]:
        texts = {"system prompt": self._system, "source prefix": self._prefix}
        previews = {
            name: repr(text[:_CHARACTERS_SHOWN]) + ("..." if len(text) > _CHARACTERS_SHOWN else "")
            for name, text in texts.items()
            if text
        }
        return {"template": self.description, **previews}

    def note_cut(self, what: str, record: Record, report: Report) -> None:
        if self.config.drop_long_records:
            raise TooLong
        report.note_cut(what, record)

    def formatted(self, chat: Chat) -> Chat:
        """Adds the model's instructions, gathers each message's reasoning, and sets the thinking switch."""
        [chat] = self.with_thinking([instructed(chat, self._system, self._prefix)])
        return chat.of(list(map(self.renderer.reasoning.read, chat.messages)))

    def with_thinking(
        self, chats: Sequence[Chat], record: Record | None = None, report: Report | None = None
    ) -> list[Chat]:
        """Turns thinking on in all the chats of a record if one has reasoning, unless the user has set it."""
        style = self.renderer.reasoning
        if not (switch := style.switch):
            return list(chats)
        options = switch.translated(chats[0].options)
        is_open_to_choose = switch.is_off_by_default and switch.choice(options) is None
        if is_open_to_choose and any(style.has_reasoning(turn) for chat in chats for turn in chat.messages):
            options |= switch.options(True)
            if record and report:
                report.note(_TURNED_ON, record)
        return [replace(chat, options=options) for chat in chats]

    def keep_thinking_on(self, tokenizer: PreTrainedTokenizerBase, reports: Sequence[Report]) -> None:
        """Saves thinking as the template's default if most records turned it on, so that servers do too."""
        turned_on = sum(report.notes[_TURNED_ON].records for report in reports if _TURNED_ON in report.notes)
        switch = self.renderer.reasoning.switch
        if switch and 2 * turned_on > sum(report.records for report in reports):
            set_template_defaults(tokenizer, switch.options(True))
            logger.info("Most records have reasoning, so the saved template has thinking on by default.")

    def uninstructed(self, shaped: Chat, original: Chat) -> Chat:
        return uninstructed(shaped, original, self._system, self._prefix)

    def preprocess(self, chat: Chat, record: Record, report: Report, is_prompt: bool = False) -> Chat | None:
        """Returns the chat, or None if no prompt fits."""
        [chat] = self.with_thinking([chat], record, report)
        chat = with_image_files(self.formatted(chat), record, self.renderer)
        if not is_prompt:
            chat = self._with_trainable_reasoning(chat, record, report)
        messages, template = chat.messages, self.renderer.template
        style = self.renderer.reasoning  # to a template that knows no reasoning, it is part of the content
        self._support.check(chat if style.is_native else chat.of(list(map(style.handed, messages))))
        for key in sorted(unknown_keys(chat, template)):
            report.note_key(
                f"have the key {key!r} in a message, which neither llmtune nor the template reads", record
            )
        for key in (key for key in chat.options if not is_option(template, key)):
            report.note_key(
                f"have {key!r} in chat_template_kwargs, which is no option of the template", record
            )
        if not self.renderer.is_plain and not all(
            messages[index]["content"].strip() for index in _indices_of("user", messages)
        ):
            report.note("have an empty or missing question", record)
        stripped = [
            self.renderer.without_end_token(message)
            if message["role"] == "assistant"
            else without_marks(message)
            for message in messages
        ]
        text = "\n".join(texts_in([stripped, chat.tools]))
        as_text(text, "messages")  # a tool's arguments and schemas have not been looked at yet
        if self.renderer.images:
            self._check_for_image_tokens(text, record, report)
        if self._is_rendered(messages):
            report.note(
                "have a prompt that is in the template's format already, and would be formatted twice; "
                "--template plain takes it as it is",
                record,
            )
        elif found := self._control.search(text):
            report.note(
                f"have the control token {found[0]} in a message, which is read as {self._read_as}", record
            )
        return self._fit_source(chat, record, report, is_prompt) if self._most_source else chat

    def _with_trainable_reasoning(self, chat: Chat, record: Record, report: Report) -> Chat:
        """A model that is told not to think writes no reasoning, so none would be in its history either."""
        style = self.renderer.reasoning
        if style.switch and style.switch.choice(chat.options) is False:
            if any(map(style.has_reasoning, chat.messages)):
                report.note(THINKING_IS_OFF, record)
            return chat.of(list(map(style.removed, chat.messages)))
        if not style.is_native and any(REASONING in message for message in chat.messages):
            report.note(
                "have reasoning that the template has no place for, so it goes in <think> tags", record
            )
        return chat

    def _check_for_image_tokens(self, text: str, record: Record, report: Report) -> None:
        """A placeholder in the text would take a part of another record's image."""
        token = self.renderer.tokenizer.convert_ids_to_tokens(self.renderer.require_images().placeholder)
        if token and token in text and not self.config.split_special_tokens:
            raise UsageError(f"the text has the model's image token {token}, and there is no image for it.")
        if IMAGE in text:
            report.note(f"have the mark {IMAGE} and no image for it, so it is read as text", record)

    def _is_rendered(self, messages: list[Message]) -> bool:
        handover = self.renderer.handover
        questions = [message["content"] for message in messages if message["role"] == "user"]
        return len(questions) == 1 and len(handover) > _SHORTEST_HANDOVER and handover in questions[0]

    def _fit_source(self, chat: Chat, record: Record, report: Report, is_prompt: bool) -> Chat | None:
        limit, messages = self._most_source or 0, chat.messages
        completions = [] if is_prompt else _indices_of("assistant", messages)
        end = completions[-1] if completions else len(messages)

        def fits(candidate: list[Message]) -> bool:
            return (
                len(self.renderer.ids(chat.of(candidate), add_generation_prompt=True, limit=limit)) <= limit
            )

        if not end or fits(messages[:end]):
            return chat
        if shorter := _shortened(messages[:end], fits):
            self.note_cut(f"had their prompt cut to --max_source_length {limit}", record, report)
            return chat.of(shorter + messages[end:])
        report.note(f"were dropped: no question fits in --max_source_length {limit}", record)
        return None


def _shortened(prompt: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message] | None:
    """Drops the oldest exchanges, then the end of the last question. The template's own tokens stay."""
    if not (users := _indices_of("user", prompt)):
        return None
    opening, (question, *rest) = prompt[: users[0]], prompt[users[-1] :]
    first = bisect.bisect_left(users, True, key=lambda user: fits(opening + prompt[user:]))
    if first < len(users):
        return opening + prompt[users[first] :]

    def cut_to(length: int) -> list[Message]:
        return [*opening, question | {"content": question["content"][:length]}, *rest]

    least = question["content"].rfind(IMAGE) + len(IMAGE) if "images" in question else 1
    lengths = range(least, len(question["content"]) + 1)
    fitting = bisect.bisect_left(lengths, True, key=lambda length: not fits(cut_to(length)))
    return cut_to(lengths[fitting - 1]) if fitting else None


def _indices_of(role: str, messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == role]
