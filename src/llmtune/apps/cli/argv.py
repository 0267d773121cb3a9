"""Turns the words of a command into flat settings.

Types and names are checked later, as for Python's keys, because the flags of `TrainingArguments` and of a
user's stage cannot be known without torch.
"""

import argparse
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from llmtune.apps.field_types import kinds_of, takes_list, takes_text
from llmtune.core.config.aliases import current_name
from llmtune.core.config.dialects import FORMAT, with_format
from llmtune.core.config.types import names_in
from llmtune.core.config.values import convert
from llmtune.core.config.yaml_files import read_settings
from llmtune.errors import UsageError, did_you_mean

COMMANDS = ("train", "check", "sweep", "chat", "predict", "eval", "export", "serve", "runs", "ui")
_FLAG = re.compile(r"--([^\W\d][\w.-]*)(=|\Z)")
_ESCAPE = "\0"  # no argument of a process can hold it


class Parser(argparse.ArgumentParser):
    def __init__(self, advice: str = "See `llmtune --help`.") -> None:
        super().__init__(add_help=False, allow_abbrev=False, epilog=advice)

    def error(self, message: str) -> NoReturn:
        message = message.replace("unrecognized arguments: --", "There is no option --")
        raise UsageError(f"{message}. {self.epilog}")


def read_arguments(words: Sequence[str], aliases: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Reads an optional settings file, and then flags that override it.

    `aliases` are a command's further names for its flags.
    """

    def setting_of(name: str) -> str:
        return (aliases or {}).get(current_name(name), current_name(name))

    words = list(_escaped(words))
    parser = Parser()
    for name in dict.fromkeys(match[1] for match in map(_FLAG.match, words) if match):
        parser.add_argument(f"--{name}", nargs="*", action="append", type=_unescaped)
    parsed, positional = parser.parse_known_args(words)
    flags = {name: _value(name, uses, setting_of(name)) for name, uses in vars(parsed).items()}
    flags.pop("local_rank", None)
    stored = with_format(_read_file(list(map(_unescaped, positional))), flags.get(FORMAT))
    return _overriding(stored, flags, setting_of)


def _escaped(words: Sequence[str]) -> Iterator[str]:
    """Marks the values, since argparse would take -1e-5 or a line of dashes for a flag."""
    for previous, word in itertools.pairwise(["", *words]):
        is_sentence = len(word.split()) > 1 and previous.startswith("--") and takes_text(previous[2:])
        if _FLAG.match(word) and not is_sentence:
            yield from word.replace("=", f"={_ESCAPE}", 1).split("=", 1)
        else:
            yield _ESCAPE + word


def _unescaped(word: str) -> str:
    return word.removeprefix(_ESCAPE)


def _value(name: str, uses: list[list[str]], setting: str) -> Any:
    """A flag alone is true. A list that is given several times is joined; any other flag may only repeat."""
    if [] in uses and takes_text(name):
        raise UsageError(f"--{name} needs a value. Write one that looks like a flag as --{name}=VALUE.")
    if name == "vary":  # each of its words has commas of its own
        return list(itertools.chain(*uses))
    values = uses[0]
    has_weights = takes_list(setting) and float in kinds_of(setting)  # which may be equal
    if any(other != values or has_weights for other in uses[1:]):
        if not takes_list(setting):
            raise UsageError(f"--{name} is given more than once, with different values. Keep one.")
        values = [item for value in itertools.chain(*uses) for item in names_in(value)]
    if len(values) == 1:
        return None if values[0] == "null" else values[0]
    return values or True


def _overriding(
    stored: dict[str, Any], flags: dict[str, Any], setting_of: Callable[[str], str]
) -> dict[str, Any]:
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
    overridden = {setting_of(name) for name in flags if name not in idle}
    return {name: value for name, value in stored.items() if setting_of(name) not in overridden} | flags


def _read_file(words: list[str]) -> dict[str, Any]:
    if not words:
        return {}
    if Path(words[0]).suffix.lower() not in (".yaml", ".yml", ".json"):
        hint = did_you_mean(words[0], COMMANDS) or " Flags start with two dashes; see `llmtune --help`."
        raise UsageError(f"{words[0]} is neither a command nor a YAML or JSON file.{hint}")
    if len(words) > 1:
        raise UsageError(f"Unexpected {words[1]} after the settings file. Write a flag as --name value.")
    settings = read_settings(Path(words[0]), takes_text)
    return {str(name): value for name, value in settings.items()}
