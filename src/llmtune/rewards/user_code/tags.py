"""Tells a format reward, which checks the tags around reasoning, from a function that wants the answer."""

import functools
import inspect
import re
import sys
import sysconfig
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any

# The tag, a pattern that has it among alternatives, or the bare name from which a tag is built.
_THINK_TAG = re.compile(r"think\\?[>\]]|[(|:]think[|)]|\A/?think(\||\Z)|\|think\Z", re.IGNORECASE)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def mentions_think_tag(function: Any) -> bool:
    """Searches the texts and patterns that a function can reach through its names, containers and classes."""
    package = _package_of(getattr(function, "func", function))
    pending, seen = [function, type(function).__call__], {}
    while pending:
        if isinstance(value := pending.pop(), str | re.Pattern):
            if _THINK_TAG.search(str(getattr(value, "pattern", value))):
                return True
        elif id(value) not in seen:
            seen[id(value)] = value  # which keeps its id from being used again
            pending += _parts_of(value, package)
    return False


def _parts_of(value: Any, package: str) -> list[Any]:
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, tuple | list | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if inspect.isfunction(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_named_by(value, package)]
    attributes = getattr(value, "__dict__", {})
    # A library's objects stay closed: a tokenizer has the tag, whatever the function does with it.
    if isinstance(value, type):
        return [*attributes.values(), *value.__bases__] if _is_users(value, package) else []
    if isinstance(value, SimpleNamespace) or _is_users(type(value), package):
        slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
        return [type(value), *attributes.values(), *(getattr(value, name, None) for name, _ in slots)]
    return [attributes.get("__wrapped__")]  # of a cached function


def _named_by(function: Any, package: str) -> list[Any]:
    names = _names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    if _is_users(function, package):
        named += [vars(module).get(name) for module in filter(inspect.ismodule, named) for name in names]
    else:  # a library's imports and caches, such as that of `re`, say nothing about this function
        named = [
            part
            for part in named
            if isinstance(part, str | re.Pattern)
            or (inspect.isfunction(part) and part.__module__ == function.__module__)
        ]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # from a variable that is not bound yet
            named.append(cell.cell_contents)
    return named


def _is_users(code: Any, package: str) -> bool:
    """Tells the user's function or class from a library's. The reward's own package may be installed too."""
    if _package_of(code) in ("llmtune", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    return _package_of(code) == package or not file.startswith(_LIBRARIES)


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _names_in(code: CodeType) -> set[str]:
    """Includes the names in nested code, such as a comprehension."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))
