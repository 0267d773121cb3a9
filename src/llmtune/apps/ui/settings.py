"""Describes options for a form, and writes a form's values as the command and the YAML that repeat it."""

import json
import shlex
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from llmtune.apps.field_types import kinds_of, takes_text
from llmtune.core.config.declaration import Methods, Options, Saved
from llmtune.core.config.options import CommonOptions
from llmtune.stages.options import GROUPS, BuiltInConfig
from llmtune.stages.registry import DEFAULT_STAGE, STAGE_ALIASES, stages_with

Settings = dict[str, Any]


@dataclass(frozen=True)
class Option:
    name: str
    heading: str
    help: str
    default: str = ""
    choices: tuple[str, ...] = ()

    def matches(self, query: str) -> bool:
        text = f"--{self.name} {self.name.replace('_', ' ')} {self.heading} {self.help}".lower()
        return all(word in text for word in query.lower().split())


def options_of(*groups: type[Options]) -> dict[str, Option]:
    found = {}
    for group in groups:
        for name, field in group.model_fields.items():
            members = _members(field.annotation)
            literals = (kind for kind in members if typing.get_origin(kind) is typing.Literal)
            words = [word for kind in literals for word in typing.get_args(kind)]
            choices = tuple(map(as_text, [True, False] if bool in members else words))
            default = "" if field.is_required() else as_text(field.default)
            found[name] = Option(name, str(group.__doc__), field.description or "", default, choices)
    return found


def _members(annotation: Any) -> list[Any]:
    """Returns the types that an annotation joins."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated):
        return [member for part in typing.get_args(annotation) for member in _members(part)]
    return [annotation]


def stage_of(settings: Mapping[str, Any]) -> str:
    stage = str(settings.get("stage", DEFAULT_STAGE))
    return STAGE_ALIASES.get(stage, stage)


def training_options(stage: str, method: str) -> dict[str, Option]:
    """Returns llmtune's own options that can have an effect. A secret has no place in a saved form."""
    methods = BuiltInConfig.marked(Methods)
    return {
        name: option
        for name, option in options_of(*GROUPS).items()
        if stage in stages_with(name) or name in CommonOptions.model_fields
        if (name not in methods or method in methods[name].names)
        if name not in ("hub_token", "num_processes")  # the latter has a field of its own
    }


def without_defaults(settings: Mapping[str, Any]) -> Settings:
    """Leaves out what a run has saved although it was not chosen, and what was meant for its folder alone."""
    fields, saved = BuiltInConfig.model_fields, BuiltInConfig.marked(Saved)
    return {
        name: value
        for name, value in settings.items()
        if name not in fields or value != fields[name].default or name == "stage"
        if name not in ("output_dir", "logging_dir", "resume_from_checkpoint", "gives_scores")
        if saved.get(name) is not Saved.NEVER
    }


def with_edit(saved: Settings, edited: Settings, name: str) -> Settings:
    """Returns the saved settings, with that one as it is in `edited`, or without it."""
    if name in edited:
        return saved | {name: edited[name]}
    return {key: value for key, value in saved.items() if key != name}


def as_text(value: Any, name: str = "") -> str:
    """Writes a value as its flag takes it."""
    if name == "eval_dataset" and isinstance(value, dict):
        value = [f"{label}={data}" if label else data for label, data in value.items()]
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    if isinstance(value, dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str) if value != {} else ""
    return "" if value is None else str(value)


def from_text(text: str, name: str) -> Any:
    """Reads a number or a switch, so that the YAML has it without quotes. The command checks all values."""
    if text != "null" and not takes_text(name) and list not in kinds_of(name):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def as_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


def command_words(
    command: str, settings: Mapping[str, Any], processes: int = 1, file: Path | None = None
) -> list[str]:
    """Returns the command, with the settings as flags or else in a `file`."""
    words = ["llmtune", *([] if command == "train" else [command])]
    is_launched = processes > 1 or settings.get("deepspeed") or settings.get("fsdp")
    flags = {"num_processes": processes} if is_launched else {}
    words += [str(file)] if file else []
    for name, value in (flags if file else {**settings, **flags}).items():
        text = as_text(value, name)
        words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return words


def as_command(command: str, settings: Mapping[str, Any], processes: int = 1) -> str:
    """Writes the command for a shell, with a line for each flag."""
    words = command_words(command, settings, processes)
    breaks = (" \\\n  " if word.startswith("--") else " " for word in words)
    return "".join(gap + shlex.quote(word) for gap, word in zip(breaks, words, strict=True)).lstrip()
