"""Keeps tokens and keys out of what a run prints, saves or hands to a tracker."""

import os
import re
from typing import Any

_SECRET_VARIABLE = re.compile(r"TOKEN$|API_?KEY|ACCESS_KEY|SECRET|PASSWORD", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s]+(?=@)")  # a Hub token; a login in a URL
_SHORTEST = 8  # a shorter value would also blank out ordinary words
_given: set[str] = set()


def keep_secret(value: object) -> None:
    _given.add(str(value))


def redact(text: str) -> str:
    known = _given | {value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for secret in known:
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _SECRET_TEXT.sub("***", text)


def redact_all(value: Any) -> Any:
    """Redacts every text in nested lists and mappings, before an encoding could hide it behind escapes."""
    if isinstance(value, dict):
        return {key: redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_all, value))
    return redact(value) if isinstance(value, str) else value
