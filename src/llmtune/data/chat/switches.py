"""Finds the option that turns a template's thinking on and off, and reads the defaults that a run saved."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

ENABLE_THINKING = "enable_thinking"  # the name that users give, whatever the template calls it
_CANDIDATES = (
    (ENABLE_THINKING, True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "no_think"),
)
_SAVED_DEFAULT = re.compile(
    r"\{%- if (\w+) is not defined %\}\{%- set \1 = (.*?) %\}\{%- endif %\}\{\{- '' \}\}"
)


def as_default(name: str, value: Any) -> str:
    """Returns the Jinja that gives an option a default."""
    return f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}{{{{- '' }}}}"


@dataclass(frozen=True)
class ThinkingSwitch:
    name: str
    on: Any
    off: Any
    is_off_by_default: bool
    saved: Mapping[str, Any]  # what this run or an earlier one has set

    def options(self, is_on: bool) -> dict[str, Any]:
        return {self.name: self.on if is_on else self.off}

    def translated(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Replaces `enable_thinking` with the template's own option."""
        if ENABLE_THINKING not in options:
            return dict(options)
        others = {name: value for name, value in options.items() if name != ENABLE_THINKING}
        return self.options(bool(options[ENABLE_THINKING])) | others

    def choice(self, options: Mapping[str, Any]) -> bool | None:
        """Tells whether the user has set thinking on or off, or returns None if they have left it alone."""
        values = {**self.saved, **self.translated(options)}
        return values[self.name] != self.off if self.name in values else None


def find_switch(template: str, prompt_with: Callable[[dict[str, Any]], str]) -> ThinkingSwitch | None:
    """`prompt_with` renders a prompt under some options. Its text is empty if the template refuses them."""
    for name, on, off in _CANDIDATES:
        # A template may print any effort that it is given, so it must also know the value.
        if name not in template or (isinstance(off, str) and not re.search(f"[\"']{off}[\"']", template)):
            continue
        thinking, not_thinking = prompt_with({name: on}), prompt_with({name: off})
        if thinking and not_thinking and thinking != not_thinking:
            defaults = [value for option, value in _SAVED_DEFAULT.findall(template) if option == name]
            saved = {name: ast.literal_eval(defaults[0])} if defaults else {}
            return ThinkingSwitch(name, on, off, prompt_with({}) == not_thinking, saved)
    return None
