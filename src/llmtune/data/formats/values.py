"""Reads a field's value as text or as a list, and names the field if it is neither."""

import json
import math
from typing import Any

from llmtune.data.readers.records import Number, parse_field, plain_name
from llmtune.errors import UsageError


def as_text(value: Any, field: str) -> str:
    if isinstance(value, int | float):
        return value.text if isinstance(value, Number) else json.dumps(value)
    if not isinstance(value, str):
        raise UsageError(f"the field {field!r} must be text, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"the field {field!r} holds half of a surrogate pair, which is not text.") from None
    return value


def as_text_or_json(value: Any, field: str) -> str:
    """Writes an object or a list as JSON, which is how a model reads or generates one."""
    is_data = isinstance(value, dict | list)
    return as_text(json.dumps(value, ensure_ascii=False, default=str) if is_data else value, field)


def as_list(value: Any, field: str) -> list[Any]:
    """Returns a list, which a table may store as JSON text."""
    if isinstance(value, str):
        value = parse_field(value, field) if value.strip() else []
    if not isinstance(value, list):
        raise UsageError(f"the field {field!r} must be a list, not {type(value).__name__}.")
    return value


def as_number(value: Any, field: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise UsageError(f"the field {field!r} must hold finite numbers, not {value!r}.")


def plain_keys(item: dict[Any, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in item.items() if value is not None}
