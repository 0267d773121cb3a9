"""Reduces a record to its words, so that its layout, letter case, spacing and punctuation do not count."""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from llmtune.data.chat.reasoning import REASONING
from llmtune.data.examples import shared_length
from llmtune.data.formats.layouts import (
    CHAT_COLUMNS,
    CONTEXT_COLUMNS,
    LABEL_COLUMNS,
    Chat,
    read_chat,
    read_context,
)
from llmtune.data.formats.media import images_in
from llmtune.data.formats.messages import Message
from llmtune.data.formats.preferences import has_ranking, read_ranking
from llmtune.data.images.store import image_digest
from llmtune.data.readers.records import Record
from llmtune.errors import UsageError

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # these scripts have no spaces, so each character is a word
_IGNORED = "\\s.,;:!?\"'`\xab\xbb\xad\u2018-\u201f\u3001\u3002\u200b-\u200f\u2060\ufeff"
# Any other symbol is a word, because 2+3 is not 2*3. So is a hyphen, unless it joins two letters.
_WORD = re.compile(rf"([^\W\d{_IDEOGRAPHS}]+|\d*\.?\d+!?|!=|[^{_IGNORED}])(?:(?<=[^\W\d])-(?=[^\W\d]))?")
_EXPONENT = re.compile("[\xb2\xb3\xb9\u2070-\u207f]+")
_LONGEST_CACHED = 24  # characters between two spaces
_MOST_CACHED = 2**17
_SYSTEM_ROLES = ("system", "developer")
_ID_COLUMNS = ("id", "idx", "index", "row", "uid", "uuid")
_JSON_OBJECT = re.compile(r'\{\s*"')
_SHORTEST_PROSE = 15  # words. A shorter completion is a label.
_PROSE_SAMPLE = 200  # characters, which are enough to hold those words


class Content(NamedTuple):
    """Each text is words with a space between them. A document is a completion without a prompt."""

    system: str  # with the tools
    prompt: str
    completions: list[str]
    images: list[str]  # their digests
    labels: str  # whatever else is learned from, such as a verdict or a reward's columns
    opening: str  # as it was written
    turns: Sequence[Message] = ()  # all of the assistant's, also those within the prompt

    @property
    def key(self) -> int:
        return key_of(self.system, self.prompt, *self.images, self.labels, *self.completions)

    @property
    def prompt_key(self) -> int:
        """Leaves out the system prompt, which evaluation data often lacks. It is 0 without a prompt."""
        return key_of(self.prompt, *self.images) if self.prompt else 0

    def decisions(self) -> Iterator[str]:
        """Yields the tool calls, labels and JSON of every turn. In those, any edit teaches something else."""
        for turn in self.turns:
            text = turn["content"] or ""
            if is_prose(_words(text[:_PROSE_SAMPLE])):
                text = text[start.start() : text.rfind("}")] if (start := _JSON_OBJECT.search(text)) else ""
            if words := _words(_calls(turn) + text):
                yield words


def is_prose(words: str) -> bool:
    return words.count(" ") + 1 >= _SHORTEST_PROSE and not words.startswith(("{", "[", "json {"))


def key_of(*texts: str) -> int:
    return xxhash.xxh3_64_intdigest("\n".join(texts).encode(errors="replace"))


def content_of(record: Record) -> Content:
    """Takes any record, and leaves it to the stage's encoder to refuse a bad one."""
    if record.is_document:
        text = str(record.fields.get("text", ""))
        return Content("", "", [_words(text)], [], "", text)
    labels = {name: str(record.fields[name]).lower() for name in LABEL_COLUMNS if name in record.fields}
    chats, columns = _read(record, labels)
    if not chats:
        text = str(record.fields.get("text", ""))
        others = {name: value for name, value in record.fields.items() if name != "text"}
        return Content("", "", [_words(text)], [], _words(_as_json(others)), text or _as_json(others))

    first = chats[0].messages
    end = len(first) - (first[-1]["role"] == "assistant")
    end = min([end, *(shared_length(first, chat.messages) for chat in chats[1:])])
    system = [message for message in first[:end] if message["role"] in _SYSTEM_ROLES]
    prompt = [message for message in first[:end] if message["role"] not in _SYSTEM_ROLES]
    completions = [_words(_text(chat.messages[end:])) for chat in chats if len(chat.messages) > end]
    opening = _text(prompt)
    if record.fields.keys() & CHAT_COLUMNS:  # beside messages, a context is for a hypernetwork
        opening += "".join(f"\n{record.fields[name]}" for name in CONTEXT_COLUMNS if record.fields.get(name))
    labels |= chats[0].options
    if not completions:  # then rewards may tell it from the others by any column
        labels |= {
            name: record.fields[name] for name in sorted(record.fields.keys() - {*columns, *_ID_COLUMNS})
        }
    return Content(
        _cached_words(_text(system) + _as_json(chats[0].tools)),
        _words(opening),
        completions,
        [image_digest(image, record.folder) for image in images_in(first)],
        _as_json(labels),
        opening or _text(first),
        [message for chat in chats for message in chat.messages if message["role"] == "assistant"],
    )


def _read(record: Record, labels: dict[str, Any]) -> tuple[list[Chat], list[str]]:
    """Returns every chat that some stage could read in the record, and adds any ranking to the labels."""
    chats, columns = list[Chat](), list[str]()
    with suppress(UsageError):
        chat, columns = read_chat(record.fields)
        chats.append(chat)
    with suppress(UsageError):
        if has_ranking(record.fields):
            ranking = read_ranking(record.fields)
            chats += ranking.chats
            labels["pairs"] = ranking.pairs
        elif not chats and (context := read_context(record.fields)):
            chats, columns = [context[0]], context[1]
    return chats, columns


def _text(messages: Sequence[Message]) -> str:
    parts = []
    for message in messages:
        parts += [_calls(message), message.get(REASONING), message["content"]]
    return "\n".join(filter(None, parts))


def _calls(message: Message) -> str:
    return _as_json([call["function"] for call in message.get("tool_calls", ())])


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True) if value else ""


def _words(text: str) -> str:
    if not text.isascii():
        text = _EXPONENT.sub(r"^\g<0>", text)  # or NFKC would make 10² the same as 102
    pieces = unicodedata.normalize("NFKC", text).casefold().split()
    return " ".join(filter(None, map(_SPLIT.__getitem__, pieces))) or " ".join(pieces)


class Memo(dict[str, Any]):
    """Remembers a function's results for short texts. A hit is faster than in `lru_cache`."""

    def __init__(self, function: Callable[[str], Any]) -> None:
        self._function = function

    def __missing__(self, text: str) -> Any:
        result = self._function(text)
        if len(self) >= _MOST_CACHED:
            self.clear()
        if len(text) <= _LONGEST_CACHED:
            self[text] = result
        return result


_SPLIT = Memo(lambda piece: " ".join(_WORD.findall(piece)))  # most pieces recur
_cached_words = functools.lru_cache(maxsize=16)(_words)
