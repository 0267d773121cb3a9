"""Tells which kind of value an option takes, for those who read settings as text."""

import functools
import types
import typing
from typing import Any

from llmtune.core.config.aliases import current_name
from llmtune.core.config.command_options import ExportConfig, Request, ServeConfig
from llmtune.stages.options import BuiltInConfig

_OF_THE_TRAINER = {"run_name": str, "project": str, "report_to": list}


@functools.cache
def _annotations() -> dict[str, Any]:
    annotations = {
        name: field.annotation
        for kind in (Request, ExportConfig, ServeConfig, BuiltInConfig)
        for name, field in kind.model_fields.items()
    }
    return annotations | _OF_THE_TRAINER


def kinds_of(name: str) -> set[Any]:
    return _kinds(_annotations().get(name))


def takes_list(name: str) -> bool:
    return name == "eval_dataset" or list in kinds_of(name)


def takes_text(key: str) -> bool:
    kinds = kinds_of(current_name(key))
    return bool(kinds & {str, Any}) and kinds <= {str, list, type(None), Any}


def _kinds(annotation: Any) -> set[Any]:
    """Returns the plain types in an annotation, such as list and str for `list[Location]`."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _kinds(members[0])
    if origin in (typing.Union, types.UnionType, list):
        return {kind for member in members for kind in _kinds(member)} | ({list} if origin is list else set())
    return {origin or annotation} if annotation else set()
