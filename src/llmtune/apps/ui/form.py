"""Builds fields from the options' declarations, and shows each mistake beside its field."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nicegui import background_tasks, ui

from llmtune.apps.ui import messages
from llmtune.apps.ui.settings import Option, Settings, as_text, from_text
from llmtune.apps.ui.widgets import Region, box, clean, reporting, text
from llmtune.errors import UsageError

Field = ui.input | ui.select
Suggestions = Callable[[], Sequence[str]]
_MOST_SUGGESTED, _MOST_ERROR_LINES = 300, 3
# NiceGUI sends the keys that were typed without a connection in any order, so the whole text follows them.
_ONCE_CONNECTED = """() => {
const wait = () => setTimeout(window.did_handshake ? () => emit(getElement(ID).inputValue) : wait, 50);
if (!window.did_handshake) wait();
}"""


class Form:
    """`values` holds only what the user has set, so everything else keeps the command's own default.

    It follows every key, and so does `on_edit`, which saves it. `on_change` gets a setting's name only once
    the user has left its field, since a check may download the model that is named.
    """

    def __init__(
        self,
        values: Settings,
        on_change: Callable[[str], Any],
        on_edit: Callable[[Settings, str], object] = lambda *_: None,
    ) -> None:
        self.values, self._on_change, self._on_edit = values, on_change, on_edit
        self.labels: dict[str, str] = {}
        self._client = ui.context.client
        self._fields: dict[Field, str] = {}
        self._menus: list[Callable[[], None]] = []
        self._further: tuple[Mapping[str, Option], ui.element] | None = None
        self._errors: Sequence[str] = ()
        self._texts_before: dict[str, str] = {}  # of the edits that `on_change` does not know yet
        self._edits = 0
        self._reaction: asyncio.Task[None] | None = None

    def field(
        self, option: Option, label: str = "", suggestions: Suggestions | None = None, hint: str | None = None
    ) -> Field:
        """A field without a `label` is called by its flag."""
        name = option.name
        widget: Field
        if option.choices:
            widget = ui.select(list(option.choices), label=label or f"--{name}", clearable=True)
        else:
            # A value that is set later is sent again on connecting, over what has been typed by then.
            widget = ui.input(label or f"--{name}", value=self._text(name))
            widget.props("spellcheck=false autocomplete=off")
            for event in ("blur", "keydown.enter"):
                widget.on(event, reporting(self._commit))
            widget.on(
                "update:value",
                lambda event: reporting(lambda: self.set(name, event.args, widget))(),
                js_handler=_ONCE_CONNECTED.replace("ID", str(widget.id)),
            )
            if suggestions:
                self._suggest(widget, name, suggestions)
        widget.props("outlined dense stack-label hide-bottom-space no-error-icon").classes(
            "" if label else "flag"
        )
        self._fields[widget] = name
        if label:
            self.labels[name] = label
        if words := option.help if hint is None else hint:
            widget.props["hint"] = words
        _display(widget, self._text(name))
        self.show_default(name, option.default)
        widget.error = self._blame().get(name)
        enter = self.set if option.choices else self._edit
        widget.on_value_change(reporting(lambda: enter(name, widget.value, widget)))
        return widget

    def further_fields(self, options: Mapping[str, Option]) -> None:
        """Any of these options gets a field here once it is set, or a message names it."""
        offered = {name: options[name] for name in options if name != "hub_token"}  # a form is saved to disk
        self._further = offered, box("region fields")
        self._offer(list(self.values))

    def set(self, name: str, entered: str | None, source: Field | None = None) -> None:
        self._edit(name, entered, source)
        self._commit()

    def forget(self, names: Iterable[str]) -> None:
        """Empties fields, without a call of `on_change`."""
        for name in self.values.keys() & names:
            del self.values[name]
            for field in self._fields_of(name):
                _display(field, "")
            self._on_edit(self.values, name)

    def refresh(self, name: str = "") -> None:
        """Calls `on_change`, which gets no name if the change is outside the fields."""
        reaction = reporting(functools.partial(self._on_change, name))
        self._reaction = background_tasks.create(reaction(), context=self._client)

    async def settle(self) -> None:
        """An action calls this first, to wait until the page has dealt with all that the fields show."""
        edits = self._edits
        self._commit()
        if not self._reaction:
            self.refresh()
        while self._reaction and not self._reaction.done():
            await asyncio.wait([self._reaction])
        if edits != self._edits:
            raise UsageError("The form has changed since you pressed the button. Press it again.")

    def show_default(self, name: str, default: str) -> None:
        for field in self._fields_of(name) if default else ():
            field.props["placeholder"] = default
            if isinstance(field, ui.select):
                _display(field, self._text(name))

    def show_error(self, *errors: str) -> bool:
        """Returns whether a field has taken any of them."""
        self._errors = errors
        self._offer(messages.flags_in("\n".join(errors)))
        blamed = self._blame()
        for field, name in self._visible().items():
            field.error = blamed.get(name)
        return bool(blamed)

    def marked(self) -> list[str]:
        return list(self._blame())

    def reword(self, message: str) -> str:
        """Returns the message with labels for its flags, and draws the fields for them that were missing."""
        self._offer(messages.flags_in(message))
        return messages.reword(message, self._label)

    def suggest_anew(self) -> None:
        for fill in self._menus:
            fill()

    def _text(self, name: str) -> str:
        return as_text(self.values.get(name), name)

    def _edit(self, name: str, entered: str | None, source: Field | None) -> None:
        entered, before = entered or "", self._text(name)
        if name not in ("system_prompt", "source_prefix"):
            entered = entered.strip()
        value = from_text(entered, name)
        if (name in self.values) == bool(entered) and before in (entered, as_text(value, name)):
            return
        if entered:
            self.values[name] = value
        else:
            del self.values[name]
        self._texts_before.setdefault(name, before)
        self._edits += 1
        for field in self._fields_of(name):
            if field is not source or isinstance(field, ui.select):
                _display(field, entered)
        self._on_edit(self.values, name)

    def _commit(self) -> None:
        while self._texts_before:
            name, before = self._texts_before.popitem()
            if before != self._text(name):
                self.refresh(name)

    def _label(self, name: str) -> str | None:
        return self.labels.get(name) or (name.replace("_", " ").capitalize() if self._further else None)

    def _offer(self, names: Iterable[str]) -> None:
        if self._further:
            options, container = self._further
            with container:
                for name in (name for name in names if name in options and name not in self.labels):
                    self.field(options[name], self._label(name) or "")

    def _blame(self) -> dict[str, str]:
        names, blamed = {*self._visible().values()}, dict[str, str]()
        for error in reversed(self._errors):
            blamed |= messages.blame(clean(error), names, self.values)
        return {
            name: "\n".join(messages.reword(error, self._label).splitlines()[:_MOST_ERROR_LINES])
            for name, error in blamed.items()
        }

    def _visible(self) -> dict[Field, str]:
        return {field: name for field, name in self._fields.items() if not field.is_deleted}

    def _fields_of(self, name: str) -> list[Field]:
        return [field for field, option in self._visible().items() if option == name]

    def _suggest(self, field: ui.input, name: str, suggestions: Suggestions) -> None:
        def draw(names: Sequence[str]) -> None:
            for suggestion in names[:_MOST_SUGGESTED]:
                choose = functools.partial(self.set, name, suggestion)
                ui.menu_item(clean(suggestion), reporting(choose)).props("dense")
            if len(names) > _MOST_SUGGESTED:
                text(f"Type the name of any of the {len(names) - _MOST_SUGGESTED:,} others.", "faint")
            opener.visible = bool(names)

        with (
            field.add_slot("append"),
            ui.button(icon="expand_more", color=None).props("flat dense") as opener,
        ):
            opener.props["aria-label"] = f"Choose the {str(field.label).lower()}"
            with ui.menu().props('anchor="bottom right" self="top right"'):
                menu = Region("menu")
        self._menus.append(fill := lambda: menu.show(draw, suggestions()))
        fill()


def _display(field: Field, entered: str) -> None:
    if isinstance(field, ui.input):
        field.value = entered
        return
    field.set_options(list(dict.fromkeys([*field.options, *filter(None, [entered])])), value=entered or None)
    # A select has no placeholder of its own.
    field.props["display-value"] = entered or field.props.get("placeholder", "")
    field.classes(remove="unset") if entered else field.classes("unset")
