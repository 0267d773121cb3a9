"""Draws the parts that pages share. Whatever they are given is set as text, and never read as markup."""

import asyncio
import functools
import inspect
import json
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from nicegui import events, ui
from nicegui.elements.mixins.text_element import TextElement

from llmtune.apps.ui.workers import Superseded
from llmtune.core.redaction import redact
from llmtune.core.text import printable
from llmtune.errors import UsageError

_ICONS = {
    "error": "error_outline",
    "warning": "warning_amber",
    "good": "check_circle_outline",
    "info": "info_outline",
}
# Text that an input method is still composing is sent only a tick after its field has lost the focus.
_CLICK = """e => {
if (document.activeElement.qComposing) document.activeElement.blur();
if (!(e.detail > 1)) setTimeout(emit);
}"""
_MOST_CHARACTERS = 100_000
SECONDS_BETWEEN_LOOKS = 1.0


def clean(value: object) -> str:
    cleaned = printable(redact(str(value))).encode(errors="backslashreplace").decode()
    rest = len(cleaned) - _MOST_CHARACTERS
    return f"{cleaned[:_MOST_CHARACTERS]} [and {rest:,} more characters]" if rest > 0 else cleaned


def text(value: object, classes: str = "", tag: str = "div") -> TextElement:
    return TextElement(tag=tag, text=clean(value)).classes(classes)


def box(classes: str = "", tag: str = "div") -> ui.element:
    return ui.element(tag).classes(classes)


def link(label: str, page: str, classes: str = "", **query: Any) -> TextElement:
    element = text(label, classes, "a")
    element.props["href"] = address(page, **query)
    return element


def address(page: str, **query: Any) -> str:
    return f"{page}?{urlencode(query, doseq=True)}" if query else page


def button(
    label: str, action: Callable[[], Any], icon: str | None = None, kind: str = "plain", repeats: bool = False
) -> ui.button:
    """`kind` is primary, plain, danger or bare. A bare button shows only its icon.

    Unless it `repeats`, a button ignores clicks while its action runs. It also ignores the second half of a
    double click, whose first half may have been meant for a button that was in its place.
    """
    running = asyncio.Lock()

    async def on_click() -> None:
        if repeats or not running.locked():
            async with running:
                element.props["loading"] = kind == "primary"
                try:
                    await reporting(action)()
                finally:
                    if not element.is_deleted:
                        element.props["loading"] = False

    element = ui.button("" if kind == "bare" else label, icon=icon, color=None)
    element.on("click", on_click, js_handler="() => emit()" if repeats else _CLICK)
    # A field that lost the focus would start a check, which can move the button before the mouse comes up.
    element.on("mousedown", js_handler="e => e.preventDefault()")
    element.props["aria-label"] = label
    return element.props("unelevated no-caps").classes(kind)


def file_button(
    label: str, icon: str, take: Callable[[ui.upload.FileUpload], Any], most_bytes: int, kind: str = "plain"
) -> None:
    async def on_upload(event: events.UploadEventArguments) -> None:
        upload.reset()
        await reporting(lambda: take(event.file))()

    refusal = f"That file is over the limit of {most_bytes / 1e6:,.0f} MB."
    upload = ui.upload(max_file_size=most_bytes, auto_upload=True, on_upload=on_upload).classes("picker")
    upload.on_rejected(lambda: ui.notify(refusal, type="negative"))
    upload.on_begin_upload(lambda: ui.notify("Uploading…", timeout=1000))
    button(label, lambda: None, icon, kind).on(
        "click", js_handler=f"() => runMethod({upload.id}, 'pickFiles', [])"
    )


@asynccontextmanager
async def received(file: ui.upload.FileUpload, folder: Path) -> AsyncIterator[Path]:
    """Has the upload in a hidden place within the folder. An error calls it by the user's name for it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        await file.save(path := Path(scratch, file.name))
        try:
            yield path
        except UsageError as error:
            raise UsageError(str(error).replace(str(path), file.name)) from None


def reporting(action: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an action, so that a mistake of the user's comes up as a message."""

    async def act() -> None:
        client = ui.context.client  # the action may remove the element that set it off
        with client:
            try:
                if inspect.isawaitable(result := action()):
                    await result
            except (UsageError, OSError) as error:
                ui.notify(clean(error), type="negative", multi_line=True, timeout=0, close_button="Close")
            except Superseded:
                pass

    return act


def keep_up(look: Callable[[], Any], show: Callable[[Any], None]) -> Callable[[], Any]:
    """Looks at the disk in a thread, again and again, and shows what it finds. Returns a way to look now."""

    async def refresh() -> None:
        found = await asyncio.to_thread(look)
        if not timer.is_deleted:
            show(found)

    timer = ui.timer(SECONDS_BETWEEN_LOOKS, refresh)
    return refresh


class Region(ui.element):
    """A region is drawn anew only when its content changes, so that it keeps the focus and any selection."""

    def __init__(self, classes: str = "stack") -> None:
        super().__init__()
        self.classes(f"region {classes}")
        self._drawn: tuple[Any, ...] = ()

    def show(self, draw: Callable[..., object] | None = None, *content: Any) -> None:
        if (draw, content) != self._drawn and not self.is_deleted:
            self._drawn = (draw, content)
            with self.clear():
                if draw:
                    draw(*content)


@contextmanager
def heading(title: str, lead: str = "") -> Iterator[None]:
    """The block draws the page's actions."""
    with box("heading"):
        with box():
            text(title, tag="h1")
            if lead:
                text(lead, "faint", "p")
        with box("actions"):
            yield


@contextmanager
def card(title: str = "", lead: str = "", classes: str = "") -> Iterator[ui.element]:
    with box(f"card {classes}", "section") as element:
        if title:
            with box():
                text(title, tag="h2")
                if lead:
                    text(lead, "faint", "p")
        yield element


def notice(kind: Literal["error", "warning", "good", "info"], message: str, title: str = "") -> None:
    with box(f"notice {kind}").props(f"role={'alert' if kind == 'error' else 'status'}"):
        ui.icon(_ICONS[kind])
        with box():
            if title:
                text(title, tag="b")
            text(message, "lines")


def notices(kind: Literal["error", "warning"], messages: Iterable[str]) -> None:
    for message in messages:
        notice(kind, message)


@contextmanager
def empty(icon: str, title: str, advice: str) -> Iterator[None]:
    """Says why there is nothing to see. The block draws the ways on."""
    with box("card empty"):
        ui.icon(icon)
        text(title, tag="h2")
        text(advice, "faint", "p")
        with box("actions"):
            yield


def waiting(message: str) -> None:
    with box("waiting").props("role=status"):
        ui.spinner(size="18px")
        text(message)


def status(word: str) -> None:
    text(word, f"pill {word}", "span")


def tiles(figures: Iterable[tuple[str, str]]) -> None:
    with box("tiles", "dl"):
        for label, value in figures:
            with box():
                text(label, tag="dt")
                text(value, tag="dd")


def meter(share: float, label: str, is_over: bool = False) -> None:
    with box("meter over" if is_over else "meter").props("role=progressbar") as bar:
        box().style(f"width: {min(share, 1):.1%}")
    bar.props.update({"aria-label": label, "aria-valuenow": round(100 * min(share, 1))})


def table(header: Sequence[str], rows: Iterable[Sequence[object]], classes: str = "") -> None:
    with box("scroller").props("tabindex=0"), box(f"plain {classes}", "table"):
        if header:
            with box(tag="thead"), box(tag="tr"):
                for name in header:
                    text(name, tag="th")
        with box(tag="tbody"):
            for row in rows:
                with box(tag="tr"):
                    for cell in row:
                        text(cell, tag="td")


def pictures(thumbnails: Sequence[str]) -> None:
    if thumbnails:
        with box("pictures"):
            for number, url in enumerate(thumbnails, 1):
                box(tag="img").props.update({"src": url, "alt": f"Image {number}"})


def code(content: str, name: str) -> None:
    with box("code"):
        text(content, tag="pre").props("tabindex=0")
        copy = ui.button(icon="content_copy", color=None).props("flat dense size=sm").classes("bare")
        copy.props["aria-label"] = f"Copy {name}"
        # In the browser itself, because only a click may write to the clipboard.
        copy.on("click", js_handler=f"() => navigator.clipboard.writeText({json.dumps(clean(content))})")


def log_view(content: str) -> None:
    with box("log").props("tabindex=0 role=log"):  # its style keeps it scrolled to the end
        text(content or "Nothing has been printed yet.", tag="pre")


async def choose(title: str, consequence: str, actions: Mapping[str, str]) -> str | None:
    """`actions` has each button's label and kind. Returns the label that is pressed, or None for Cancel."""
    with ui.dialog().props("no-backdrop-dismiss") as dialog, card(title, classes="dialog"):
        text(consequence, "lines")
        with box("actions end"):
            button("Cancel", lambda: dialog.submit(None)).props("autofocus")
            for label, kind in actions.items():
                button(label, functools.partial(dialog.submit, label), kind=kind)
    answer = await dialog
    dialog.delete()
    return answer


async def confirm(title: str, consequence: str, action: str) -> bool:
    return bool(await choose(title, consequence, {action: "danger"}))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
