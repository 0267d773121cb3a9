"""Names the format of a record, and the stage that it is most likely meant for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llmtune.data.formats import layouts
from llmtune.data.formats.preferences import has_pair, has_ranking


class Format(NamedTuple):
    name: str
    stage: str


def recognise(fields: Mapping[str, Any]) -> Format | None:
    """Goes by the columns alone. Only a stage's encoder finds out whether their values are right."""

    def has(*names: str) -> bool:
        return not fields.keys().isdisjoint(names)

    has_prompt = has(*layouts.PROMPT_COLUMNS, *layouts.RARE_PROMPT_COLUMNS)
    has_completion = has_prompt and has(*layouts.COMPLETION_COLUMNS, *layouts.RARE_COMPLETION_COLUMNS)
    if has_ranking(fields):
        return Format("Preference pairs" if has_pair(fields) else "Ranked completions", "dpo")
    if has("label", "kto_tag") and (has_completion or has(*layouts.CHAT_COLUMNS)):
        return Format("Thumbs up and down", "kto")
    if has(*layouts.CHAT_COLUMNS):
        return Format("Chat messages" if has("messages") else "ShareGPT conversations", "sft")
    if has_completion:
        return Format("Alpaca instructions" if has("instruction") else "Prompts and completions", "sft")
    if has_prompt:
        return Format("Prompts", "grpo")
    return Format("Documents", "pt") if has("text") else None
