"""Fits messages that were written for a terminal to a form."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from llmtune.apps.ui.settings import as_text

_FLAG = re.compile(r"(?<![\w'-])--([a-z]\w+)")
# An error that quotes one of these values is about that option.
_NAMES = (
    "eval_dataset",
    "dataset",
    "reward_model",
    "teacher_model",
    "ref_model",
    "reward_function",
    "metric",
)
_NAMES_LAST = ("output_dir", "export_dir", "model_name_or_path")


def flags_in(message: str) -> list[str]:
    return _FLAG.findall(message)


def blame(error: str, visible: Collection[str], values: Mapping[str, Any]) -> dict[str, str]:
    """Gives each line of an error to the field that it is about. A line that names none goes on the last."""
    found: dict[str, str] = {}
    texts = {name: as_text(values.get(name), name) for name in (*_NAMES, *_NAMES_LAST) if name in visible}
    name = None
    for line in error.splitlines():
        flags = [flag for flag in flags_in(line) if flag in visible and flag != "stage"]
        quoted = [option for option, text in texts.items() if _quotes(line, text)]
        leads = [flag for flag in flags if line.startswith((f"--{flag} ", f"There is no option --{flag}."))]
        if name := next(iter([*leads, *quoted, *([] if name else flags)]), name):
            found[name] = f"{found.get(name, '')}\n{line}".strip()
    return found


def _quotes(line: str, text: str) -> bool:
    names = filter(None, (part.rpartition("=")[2].strip() for part in text.split(",")))
    return any(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", line) for name in names)


def reword(message: str, label_of: Callable[[str], str | None]) -> str:
    """Calls each flag by its field's label, and says once what is said of many records."""
    lines: dict[str, str] = {}
    for line in message.splitlines():
        is_about_a_record = line.startswith("  ") and ": " in line
        lines.setdefault(line.partition(": ")[2] if is_about_a_record else line, line)
    return _FLAG.sub(
        lambda flag: f"“{label}”" if (label := label_of(flag[1])) else flag[0], "\n".join(lines.values())
    )
