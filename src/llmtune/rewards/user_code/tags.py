"""Tells a format reward, which checks the tags around reasoning, from a function that wants the answer."""

import functools
import inspect
import re
from contextlib import suppress
from types import CodeType
from typing import Any

_THINK_TAG = re.compile(r"think\\?[>\]]", re.IGNORECASE)
_DEPTH = 8


def mentions_think_tag(value: Any, depth: int = _DEPTH) -> bool:
    """Searches a function's constants and defaults, and the texts, patterns and functions that it names."""
    if isinstance(value, str | re.Pattern):
        return bool(_THINK_TAG.search(str(getattr(value, "pattern", value))))
    return depth > 0 and any(mentions_think_tag(part, depth - 1) for part in _parts_of(value, depth))


def _parts_of(value: Any, depth: int) -> list[Any]:
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    if not inspect.isfunction(value):
        return [value.__call__] if depth == _DEPTH else []
    named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
    with suppress(ValueError):  # from a variable that is not bound yet
        named += [cell.cell_contents for cell in value.__closure__ or ()]
    # Following other modules' functions would search whole libraries.
    nearby = [part for part in named if not inspect.isfunction(part) or _is_near(part, value, depth)]
    return [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *nearby]


def _is_near(function: Any, caller: Any, depth: int) -> bool:
    return depth == _DEPTH or function.__module__ == caller.__module__


def _names_in(code: CodeType) -> set[str]:
    """Includes the names in nested code, such as a comprehension."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))
