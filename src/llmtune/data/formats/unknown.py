"""Finds the unread keys of a record or a message that may have been meant to change what is trained."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from llmtune.data.formats.columns import STANDARD_COLUMNS
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import REASONING_FIELDS
from llmtune.data.readers.records import Record, texts_in

SET_ASIDE = "original_"

_OF_A_MESSAGE = {
    "role",
    "content",
    "name",
    "id",
    "tool_calls",
    "tool_call_id",
    "weight",
    "untrained",
    "prefix",
    "images",
}
_ABOUT_THE_PROMPT = re.compile(
    r"system|instruction|context|history|tools?\b|functions|documents|thinking|template|prefi(x|ll)"
    r"|choices|options"
)
_ABOUT_THE_LOSS = re.compile(
    r"loss|train|weight|mask|label|ignore|skip|reason|thought|think|\bcot\b|rating|thumb|kto|safer"
)


def unknown_keys(chat: Chat, template: str) -> set[str]:
    """Lists the messages' keys that neither llmtune nor the template reads."""
    keys = {key for message in chat.messages for key, value in message.items() if value not in ("", [], {})}
    return {key for key in keys - _OF_A_MESSAGE - {*REASONING_FIELDS} if not mentions(template, key)}


@functools.lru_cache(maxsize=1024)
def mentions(template: str, name: str) -> bool:
    return name.isidentifier() and bool(re.search(rf"\b{name}\b", template))


def doubts(record: Record, used: list[str], has_loss: bool) -> Iterator[str]:
    """Yields a warning for each unused column whose name suggests that it should have been read."""
    for name, value in zip(record.columns, record.original.values(), strict=True):
        if name in used or value is None or (isinstance(value, str | list | dict) and not value):
            continue
        if (standard := _meant(name)) and standard not in record.fields:
            yield f"have the column {name!r}, which is not read, and looks like {standard!r}"
        elif _may_matter(name, has_loss) and not _is_set_aside(name, value, record, used):
            yield f"have the column {name!r}, which is not read, and may be meant to change what is trained"


def _is_set_aside(name: str, value: Any, record: Record, used: list[str]) -> bool:
    """A line of `predict` keeps the columns that its chat is made of, and renames any that clash."""
    if "row" not in record.fields:
        return False
    chats = "\n".join(texts_in([record.fields.get(column) for column in used]))
    texts = list(texts_in(value))
    return name.startswith(SET_ASIDE) or (bool(texts) and all(text in chats for text in texts))


@functools.lru_cache(maxsize=1024)
def _meant(name: str) -> str | None:
    close = (
        []
        if name in STANDARD_COLUMNS
        else difflib.get_close_matches(name, STANDARD_COLUMNS, n=1, cutoff=0.82)
    )
    return next(iter(close), None)


@functools.lru_cache(maxsize=1024)
def _may_matter(name: str, has_loss: bool) -> bool:
    words = re.sub(r"[\W_]+", " ", name)
    return bool(_ABOUT_THE_PROMPT.search(words) or (has_loss and _ABOUT_THE_LOSS.search(words)))
