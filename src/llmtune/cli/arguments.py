"""Turns the words of a command into flat settings. Types and names are checked later, as for Python's keys.

argparse would need every flag declared, and those of `TrainingArguments` cannot be had without torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmtune.config.files import read_settings
from llmtune.config.spellings import current_name
from llmtune.errors import UsageError, did_you_mean

COMMANDS = ("check", "chat", "predict", "eval", "export")


def read_arguments(words: Sequence[str]) -> dict[str, Any]:
    """An optional settings file, then flags that override it. A flag without a value is true."""
    positional: list[str] = []
    given: dict[str, list[str]] = {}
    values = positional
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            values = given[name.replace("-", "_")] = [value] if has_value else []
        else:
            values.append(word)
    # DeepSpeed's and torch's older launchers put --local_rank=N first, even before a settings file.
    positional += given.pop("local_rank", [])[1:]

    flags = {name: _value(values) for name, values in given.items()}
    overridden = set(map(current_name, flags))
    from_file = _read_file(positional)
    return {name: value for name, value in from_file.items() if current_name(name) not in overridden} | flags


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
    return {str(name): value for name, value in read_settings(Path(words[0])).items()}
