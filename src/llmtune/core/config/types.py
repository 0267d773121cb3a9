"""Defines the types of options' values, such as a list that may be written with commas."""

import glob
import json
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from llmtune.core import limits

_TRL_REWARDS = (
    "accuracy_reward",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "get_soft_overlong_punishment",
)
METRIC_NAMES = ("json", "label", "tool_call", "math", "judge", "text")  # of the built-in metrics


def comma_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if type(value) in (int, float) else value


def whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, str | int | float) else value


def files_matching(pattern: str) -> list[Path]:
    if Path(pattern).exists():
        return [Path(pattern)]
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (it may be absolute)


def _source(value: Any) -> Any:
    """Turns a name or path into text, and leaves an object in memory as it is."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def names_in(text: str) -> list[str]:
    """Splits a list at its commas, unless it is the name of one file."""
    return [text] if os.path.exists(text) else comma_list(text)  # noqa: PTH110 (Path raises on a long list)


def _sources(value: Any) -> list[Any]:
    value = names_in(value) if isinstance(value, str) else value
    if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value):
        return [_source(item) for item in value]
    return [_source(value)]


def _named_sources(value: Any) -> dict[str, Any]:
    """Names each set. A lone set without a name is called "", and its loss is logged as `eval_loss`."""
    if type(value) is dict:
        return {str(name): _source(source) for name, source in value.items()}
    sources = _sources(value)
    named = {}
    for source in sources:
        if isinstance(source, str) and "=" in source and not files_matching(source):
            name, source = source.split("=", 1)
        else:
            name = Path(source).stem if len(sources) > 1 else ""
        if name in named:
            raise ValueError(f"two sets are called {name!r}; name them, as in first=FILE,second=FILE")
        named[name] = _source(source)
    return named


def is_import_path(spec: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)+", spec)) and not spec.endswith(".py")


def _function(value: Any) -> Any:
    if not isinstance(value, str) or ":" in value or is_import_path(value):
        return value
    if value in _TRL_REWARDS:
        return f"trl.rewards.{value}"
    if value.lower() not in METRIC_NAMES:
        raise ValueError(
            f"it must be FILE.py:NAME, MODULE.NAME, or one of {', '.join([*METRIC_NAMES, *_TRL_REWARDS])}"
        )
    return value.lower()


def _functions(value: Any) -> Any:
    is_one = callable(value) or (isinstance(value, str) and os.path.isfile(value.rpartition(":")[0]))  # noqa: PTH113
    values = [value] if is_one else comma_list(value)
    return list(values) if isinstance(values, tuple) else values


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"it {limits.TOO_DEEP.rstrip('.')}") from None
    if excess := limits.excess(value):
        raise ValueError(f"it {excess.rstrip('.')}")
    return value


def _json_object(value: Any) -> Any:
    return parse_json(value) if isinstance(value, str) else value


def _pattern(value: str) -> str:
    try:
        return re.compile(value).pattern
    except re.error as error:
        raise ValueError(f"it is no regular expression ({error})") from None


def _jinja(value: str) -> str:
    """Reads a template's file, so that a run saves the text itself."""
    if "{" in value or not value.lower().endswith((".jinja", ".jinja2", ".j2", ".txt")):
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise ValueError("it is no readable UTF-8 file") from None


def _column_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


Jinja = Annotated[str, AfterValidator(_jinja)]
Columns = Annotated[str, BeforeValidator(_column_list)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Names = Annotated[list[str], BeforeValidator(comma_list)]
Words = Annotated[
    list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
]
Source = Annotated[Any, BeforeValidator(_source)]
Location = Annotated[str, BeforeValidator(_source), Field(min_length=1)]
Sources = Annotated[list[Any], BeforeValidator(_sources)]
NamedSources = Annotated[dict[str, Any], BeforeValidator(_named_sources)]
Locations = Annotated[list[Location], BeforeValidator(_sources)]
Callables = Annotated[list[Location | Callable[..., Any]], BeforeValidator(_functions)]
Functions = Annotated[
    list[Annotated[Location | Callable[..., Any], AfterValidator(_function)]], BeforeValidator(_functions)
]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
Share = Annotated[float, Field(ge=0, le=1)]
Bits = Annotated[Literal[4, 8], BeforeValidator(whole_number)]
