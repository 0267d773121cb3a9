"""Turns a flag's text into a typed value, or into an error that names the flag."""

import reprlib
from collections.abc import Collection
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from llmtune.core.config.types import parse_json
from llmtune.errors import UsageError

_RULES = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def convert(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, str) and value.startswith("{") and "dict" in str(annotation):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise UsageError(f"--{name} is not valid JSON: {error}.") from None
    try:
        parsed = TypeAdapter(annotation, config=_RULES).validate_python(value)
    except ValidationError as error:
        raise explain(error, name) from None
    refuse_switch_as_number(name, value, parsed)
    return parsed


def refuse_switch_as_number(name: str, value: Any, parsed: Any) -> None:
    """pydantic reads true as 1, and false as 0."""
    if isinstance(value, bool) and type(parsed) in (int, float):
        raise UsageError(f"--{name} cannot be {str(value).lower()}: it should be a number.")


def refuse_idle(flags: Collection[str], reason: str) -> None:
    if flags:
        raise UsageError(f"--{min(flags)} has no effect {reason}. Remove it.")


def explain(error: ValidationError, name: str | None = None) -> UsageError:
    lines = {}
    for problem in error.errors():
        flag = f"--{name or problem['loc'][0]}"
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "missing":
            lines[flag] = f"{flag} is required."
        else:
            lines.setdefault(flag, f"{flag} cannot be {reprlib.repr(problem['input'])}: {reason}.")
    return UsageError("\n".join(lines.values()))
