"""Builds fields from the options' declarations, and shows each mistake beside its field."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nicegui import ui

from llmtune.apps.ui.settings import Option, Settings, as_text, blame, from_text
from llmtune.apps.ui.widgets import box, clean, reporting, text

_MOST_SUGGESTED = 300


class Form:
    """`values` holds only what the user has set, so everything else keeps the command's own default."""

    def __init__(self, values: Settings, on_change: Callable[[str], Any]) -> None:
        self.values, self._on_change = values, on_change
        self._fields: dict[str, ui.input | ui.select] = {}
        self._error = ""

    def field(
        self, option: Option, label: str = "", suggestions: Sequence[str] = (), hint: str | None = None
    ) -> ui.input | ui.select:
        """A field without a `label` is called by its flag."""
        name, value = option.name, as_text(self.values.get(option.name), option.name)
        widget: ui.input | ui.select
        if option.choices:
            choices = list(dict.fromkeys([*option.choices, *filter(None, [value])]))
            widget = ui.select(choices, label=label or f"--{name}", value=value or None, clearable=True)
            widget.on_value_change(reporting(lambda: self.set(name, widget.value)))
        else:
            widget = ui.input(label or f"--{name}", value=value).props("spellcheck=false autocomplete=off")
            # Not at each key, since a check may download the model that is named.
            for event in ("blur", "keydown.enter"):
                widget.on(event, reporting(lambda: self.set(name, widget.value)))
            self._suggest(widget, name, suggestions)
        widget.props("outlined dense stack-label hide-bottom-space no-error-icon").classes(
            "" if label else "flag"
        )
        self._fields[name] = widget
        if words := option.help if hint is None else hint:
            widget.props["hint"] = words
        self.show_default(name, option.default)
        widget.error = self._blame().get(name)
        return widget

    def set(self, name: str, entered: str | None) -> Any:
        entered = entered or ""
        if name not in ("system_prompt", "source_prefix"):
            entered = entered.strip()
        if entered == as_text(self.values.get(name), name):
            return None
        if entered:
            self.values[name] = from_text(entered, name)
        else:
            del self.values[name]
        if field := self._visible().get(name):
            field.value = entered or (None if isinstance(field, ui.select) else "")
            if isinstance(field, ui.select):
                self._show_placeholder(field)
        return self._on_change(name)

    def show_default(self, name: str, default: str) -> None:
        if (field := self._visible().get(name)) and default:
            field.props["placeholder"] = default
            if isinstance(field, ui.select):
                self._show_placeholder(field)

    def show_error(self, error: str = "") -> bool:
        """Returns whether a field has taken any of it."""
        self._error = error
        blamed = self._blame()
        for name, field in self._visible().items():
            field.error = blamed.get(name)
        return bool(blamed)

    def _blame(self) -> Mapping[str, str]:
        return blame(clean(self._error), self._visible(), self.values)

    def _visible(self) -> dict[str, ui.input | ui.select]:
        return {name: field for name, field in self._fields.items() if not field.is_deleted}

    def _show_placeholder(self, field: ui.select) -> None:
        """A select has no placeholder of its own."""
        field.props["display-value"] = field.value or field.props.get("placeholder", "")
        field.classes(remove="unset") if field.value else field.classes("unset")

    def _suggest(self, field: ui.input, name: str, suggestions: Sequence[str]) -> None:
        if not suggestions:
            return
        with (
            field.add_slot("append"),
            ui.button(icon="expand_more", color=None).props("flat dense") as opener,
        ):
            opener.props["aria-label"] = f"Choose the {str(field.label).lower()}"
            with ui.menu().props('anchor="bottom right" self="top right"'), box("menu"):
                for suggestion in suggestions[:_MOST_SUGGESTED]:
                    ui.menu_item(
                        clean(suggestion), reporting(functools.partial(self.set, name, suggestion))
                    ).props("dense")
                if len(suggestions) > _MOST_SUGGESTED:
                    text(
                        f"Type the name of any of the {len(suggestions) - _MOST_SUGGESTED:,} others.", "faint"
                    )
