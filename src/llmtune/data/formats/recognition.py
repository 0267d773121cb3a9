"""Names the format of a record, and what it most likely holds."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from llmtune.data.formats import layouts
from llmtune.data.formats.preferences import has_pair, has_ranking


class Format(NamedTuple):
    name: str
    content: str


def _having(*groups: Collection[str]) -> Callable[[Mapping[str, Any]], bool]:
    """Returns a test for a record that has a column of each group."""
    return lambda fields: all(not fields.keys().isdisjoint(group) for group in groups)


_PROMPT = (*layouts.PROMPT_COLUMNS, *layouts.RARE_PROMPT_COLUMNS)
_COMPLETION = (*layouts.COMPLETION_COLUMNS, *layouts.RARE_COMPLETION_COLUMNS)
# The first test that a record passes gives its format.
_FORMATS = (
    (has_pair, Format("Preference pairs", "preferences")),
    (has_ranking, Format("Ranked completions", "preferences")),
    (_having(layouts.LABEL_COLUMNS, layouts.CHAT_COLUMNS), Format("Thumbs up and down", "ratings")),
    (_having(layouts.LABEL_COLUMNS, _PROMPT, _COMPLETION), Format("Thumbs up and down", "ratings")),
    (_having(["messages"]), Format("Chat messages", "chats")),
    (_having(layouts.CHAT_COLUMNS), Format("ShareGPT conversations", "chats")),
    (_having(["instruction"], _COMPLETION), Format("Alpaca instructions", "chats")),
    (_having(_PROMPT, _COMPLETION), Format("Prompts and completions", "chats")),
    (_having(_PROMPT), Format("Prompts", "prompts")),
    (_having(["text"]), Format("Documents", "documents")),
)


def recognise(fields: Mapping[str, Any]) -> Format | None:
    """Goes by the columns alone. Only a stage's encoder finds out whether their values are right."""
    return next((found for matches, found in _FORMATS if matches(fields)), None)
