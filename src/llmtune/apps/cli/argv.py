"""Turns the words of a command into flat settings. Types and names are checked later, as for Python's keys.

argparse would need every flag declared, and those of `TrainingArguments` cannot be had without torch.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llmtune.apps.field_types import kinds_of, takes_list, takes_text
from llmtune.core.config.aliases import current_name
from llmtune.core.config.types import names_in
from llmtune.core.config.values import convert
from llmtune.core.config.yaml_files import read_settings
from llmtune.errors import UsageError, did_you_mean

COMMANDS = ("check", "chat", "predict", "eval", "export", "serve", "runs", "ui")
_FLAG = re.compile(r"--[^\W\d][\w.-]*(=|\Z)")  # any other word is a value, such as a line of dashes


def read_arguments(words: Sequence[str], aliases: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Reads an optional settings file, and then flags that override it. A flag without a value is true.

    `spellings` are a command's further names for its flags.
    """
    positional: list[str] = []
    given: dict[str, list[list[str]]] = {}  # the values at each place where a flag is given
    name, values = "", positional
    for word in words:
        awaits_text = not values and takes_text(name) and len(word.split()) > 1
        if _FLAG.match(word) and not awaits_text:
            name, has_value, value = word[2:].partition("=")
            given.setdefault(name.replace("-", "_"), []).append(values := [value] if has_value else [])
        else:
            values.append(word)
    # DeepSpeed's and torch's older launchers put --local_rank=N first, even before a settings file.
    positional += given.pop("local_rank", [[]])[0][1:]

    for name in (name for name, places in given.items() if [] in places and takes_text(name)):
        raise UsageError(f"--{name} needs a value. Write one that looks like a flag as --{name}=VALUE.")
    flags = {name: _value(_joined(name, places, aliases or {})) for name, places in given.items()}
    return _overriding(_read_file(positional), flags, aliases or {})


def _joined(name: str, places: list[list[str]], aliases: Mapping[str, str]) -> list[str]:
    """Joins the values of a list that is given several times. Any other flag may only be repeated."""
    if len(places) == 1:
        return places[0]
    setting = aliases.get(current_name(name), current_name(name))
    has_weights = takes_list(setting) and float in kinds_of(setting)  # which may be equal
    if all(values == places[0] for values in places) and not has_weights:
        return places[0]
    if not takes_list(setting):
        raise UsageError(f"--{name} is given more than once, with different values. Keep one.")
    return [item for values in places for value in values for item in names_in(value)]


def _overriding(stored: dict[str, Any], flags: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    def setting(name: str) -> str:
        return aliases.get(current_name(name), current_name(name))

    # These stand for only a part of a setting, and leave the rest of it to the file.
    keywords, thinks = stored.get("chat_template_kwargs"), flags.get("enable_thinking")
    if isinstance(keywords, dict) and thinks is not None and "chat_template_kwargs" not in flags:
        thinks = convert("enable_thinking", flags.pop("enable_thinking"), bool)
        flags["chat_template_kwargs"] = keywords | {"enable_thinking": thinks}
    idle = [
        name
        for bits in ("4", "8")
        if (name := f"load_in_{bits}bit") in flags
        and not convert(name, flags[name], bool | None)
        and str(stored.get("quantization_bit")) != bits
    ]
    overridden = {setting(name) for name in flags if name not in idle}
    return {name: value for name, value in stored.items() if setting(name) not in overridden} | flags


def _value(values: list[str]) -> Any:
    if len(values) == 1:
        return None if values[0] == "null" else values[0]
    return values or True


def _read_file(words: list[str]) -> dict[str, Any]:
    if words[:1] == ["train"]:
        words = words[1:]
    if not words:
        return {}
    if Path(words[0]).suffix.lower() not in (".yaml", ".yml", ".json"):
        hint = did_you_mean(words[0], COMMANDS) or " Flags start with two dashes; see `llmtune --help`."
        raise UsageError(f"{words[0]} is neither a command nor a YAML or JSON file.{hint}")
    if len(words) > 1:
        raise UsageError(f"Unexpected {words[1]} after the settings file. Write a flag as --name value.")
    return {str(name): value for name, value in read_settings(Path(words[0]), takes_text).items()}
