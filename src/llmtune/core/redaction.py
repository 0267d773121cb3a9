"""Keeps tokens and keys out of what a run prints, saves or hands to a tracker."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

_SECRET_VARIABLE = re.compile(r"TOKEN$|API_?KEY|ACCESS_KEY|SECRET|PASSWORD", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s]+(?=@)")  # a Hub token; a login in a URL
_URL = re.compile(r"\w+://\S+")
_TEXT_SETTING = re.compile(
    r"system_prompt|chat_template_kwargs|source_prefix|new_special_tokens|answer_pattern|\w+_(jinja|column)"
)
_SHORTEST = 8  # a shorter value would also blank out ordinary words
_secrets: set[str] = set()


def keep_secret(value: object) -> None:
    _secrets.add(str(value))


@functools.cache  # a page redacts each of its texts
def _names_secret(variable: str) -> bool:
    return bool(_SECRET_VARIABLE.search(variable))


def redact(text: str) -> str:
    known = _secrets | {os.environ.get(name, "") for name in filter(_names_secret, os.environ)}
    for secret in known:
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _SECRET_TEXT.sub("***", text)


def shapes_text(setting: str) -> bool:
    """Tells whether a setting is text that the model reads, which must never be altered."""
    return bool(_TEXT_SETTING.fullmatch(setting))


def without_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Redacts the settings that are URLs, which may have a login. Text that shapes a model stays as it is."""

    def saved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(saved, value))
        return redact(value) if isinstance(value, str) and _URL.fullmatch(value) else value

    return {name: value if shapes_text(name) else saved(value) for name, value in settings.items()}


def redact_all(value: Any) -> Any:
    """Redacts every text in nested lists and mappings, before an encoding could hide it behind escapes."""
    if isinstance(value, dict):
        return {key: redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_all, value))
    return redact(value) if isinstance(value, str) else value
