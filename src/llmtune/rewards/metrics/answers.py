"""Finds the answer in a text, and brings it into the form in which answers are compared."""

import re
from decimal import Decimal
from typing import Any

_NUMBER = r"-?\$?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+|(?<=\d))"
GSM8K = re.compile(rf"####\s*({_NUMBER})(?![.,/]?\d)")


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def ends_as_gsm8k(text: str) -> bool:
    return bool(GSM8K.fullmatch(text[text.rfind("####") :].strip()))


def last_match(pattern: str | re.Pattern[str], text: str) -> str | None:
    matches = list(re.finditer(pattern, text))
    return next((group for group in matches[-1].groups() if group), matches[-1][0]) if matches else None


def final_answer(text: str, pattern: str | re.Pattern[str] | None) -> str:
    """Returns the pattern's last match, or else all that follows the reasoning."""
    text = without_reasoning(text)
    return text if not pattern or (found := last_match(pattern, text)) is None else found


def plain(answer: str) -> str:
    """Normalises case, spaces and a full stop. A number keeps its digits, as 1.10 and 007 may be names."""
    text = " ".join(answer.casefold().split()).rstrip(".\u3002")
    return re.sub("[$,]", "", text) if re.fullmatch(_NUMBER, text) else text


def value_of(answer: str) -> str | Decimal:
    return Decimal(text) if re.fullmatch(_NUMBER, text := plain(answer)) else text


def are_equal(one: Any, other: Any) -> bool:
    """Compares JSON values. Python's own comparison would take true for 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
