"""Checks a form that names data after each change, and asks for the columns that are not found."""

import re
from collections.abc import Sequence
from typing import Any

from nicegui import ui

from llmtune.apps.ui.form import Form
from llmtune.apps.ui.review import Peek, Review
from llmtune.apps.ui.settings import Option, Settings, as_text, stage_of
from llmtune.apps.ui.widgets import Region, box, notice
from llmtune.apps.ui.workers import Worker
from llmtune.errors import UsageError
from llmtune.stages.registry import BUILT_IN, DEFAULT_STAGE

# For each kind of data, the columns that it needs, and those that it may have.
_ROLES = {
    "chats": (("prompt", "response"), ("context", "system", "history", "images")),
    "preferences": (("prompt", "chosen", "rejected"), ("system", "images")),
    "ratings": (("prompt", "response", "label"), ("system", "images")),
    "prompts": (("prompt",), ("context", "system", "images")),
    "documents": (("text",), ()),
}
COLUMNS = {kind: [f"{role}_column" for group in roles for role in group] for kind, roles in _ROLES.items()}
ALL_COLUMNS = {name for names in COLUMNS.values() for name in names}
_NO_DATA = re.compile(r"^--dataset is required.*", re.M)  # which is no mistake until a button is pressed
_DECISIVE = ("stage", "finetuning_type", "task", "dataset", "kind")  # for which other settings apply


def kind_of(settings: Settings) -> str:
    """Returns the kind of data that a run reads."""
    return BUILT_IN.get(stage_of(settings), BUILT_IN[DEFAULT_STAGE]).reads


class Checker:
    """It shows the mistakes where it is made, under the `title`. `review` is the latest check's."""

    def __init__(self, form: Form, title: str) -> None:
        self._form, self._title = form, title
        self.review, self.kind, self._notices = Review(), "chats", Region()
        self.peeked = Peek()
        self._workers: list[Worker] = []
        self._data = form.values.get("dataset")  # that the columns were chosen for
        self._last_named = self._data  # which may not have been readable
        self._deliberate: set[str] = set()
        self._fold: ui.expansion | None = None
        self._pickers: Region | None = None
        ui.context.client.on_delete(self.close)
        ui.timer(0, lambda: None if self._workers else form.refresh(), once=True)

    @property
    def worker(self) -> Worker:
        return self._workers[-1]

    def draw_pickers(self, is_folded: bool = True) -> None:
        if is_folded:
            self._fold = ui.expansion("Columns", value=not ALL_COLUMNS.isdisjoint(self._form.values))
        with self._fold.classes("fold") if self._fold else box():
            self._pickers = Region("fields")

    async def begin(self, changed: str, kind: str | None) -> None:
        """Ends the earlier check, and reads the first records. Without a `kind`, the page guesses it then."""
        self.close()
        self.add_worker()
        self._show(Review(left_out=self.review.left_out))
        self._deliberate = set() if changed in _DECISIVE else self._deliberate | {changed}
        values, data = self._form.values, self._form.values.get("dataset")
        if self._last_named not in (None, data) and "encoding" in values:  # it can garble another file
            words = f"--encoding {values['encoding']} was for the earlier data, and has been emptied."
            ui.notify(self._form.reword(words), timeout=0, close_button="Close")
            self._form.forget(["encoding"])
        self._last_named = data
        self.peeked = await self.worker.call("peek", values, kind == "documents") if data else Peek()
        if (columns := {*self.peeked.columns}) and data != self._data:
            self._data = data
            for name in ALL_COLUMNS & values.keys():
                chosen = as_text(values[name])
                if columns.isdisjoint([chosen, *chosen.split(",")]):
                    self._form.forget([name])
        if kind:
            self.read_as(kind)

    def read_as(self, kind: str) -> None:
        self.kind = kind
        if self._pickers:
            self._pickers.show(self._draw_pickers, kind, self.peeked.columns)

    async def check(self, method: str, settings: Settings, errors: Sequence[str] = ()) -> Any:
        """Returns the findings, or None once the mistakes are marked. The page may add `errors`."""

        def show(review: Review) -> None:
            found = filter(None, (_NO_DATA.sub("", error).strip() for error in review.errors))
            self._show(Review(None if errors else review.findings, [*errors, *found], review.left_out))

        try:
            await self.worker.call(method, settings, self._deliberate, on_piece=show)
        except UsageError as error:
            show(Review(errors=[str(error)]))
        return self.review.findings

    async def passes(self) -> bool:
        """Waits for the verdict on what the fields show now."""
        if self.review.errors:  # their cause may have been a file that is mended by now
            self._form.refresh()
        await self._form.settle()
        if self.review.findings is None:
            if self._form.values.keys().isdisjoint(["dataset", "task"]):
                self.explain(*self.review.errors, "--dataset is required.")
            ui.run_javascript("document.querySelector('.q-field--error')?.scrollIntoView({block: 'center'})")
        return self.review.findings is not None

    def applying(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if name not in self.review.left_out}

    def explain(self, *errors: str) -> str:
        """Marks the errors' fields, and returns the errors in the page's words."""
        if any(map(_lacks_columns, errors)):
            return self.ask_for_columns(*(error for error in errors if not _lacks_columns(error)))
        self._form.show_error(*errors)
        return self._form.reword("\n".join(errors))

    def ask_for_columns(self, *other_errors: str) -> str:
        """Brings the pickers into sight, marks them, and asks for them in one line."""
        if self._fold:
            self._fold.open()
        needed = [f"{role}_column" for role in _ROLES[self.kind][0]]
        flags = [f"--{name}" for name in [name for name in needed if name not in self._form.values] or needed]
        question = f"Choose {' and '.join(flags)}"
        if (self.peeked.kind or self.kind) != self.kind and "stage" in self._form.labels:
            question += f", or change --stage to suit {self.peeked.format.lower()}"
        self._form.show_error(*(f"{flag} is needed." for flag in flags), *other_errors)
        return self._form.reword("\n".join([f"{question}.", *other_errors]))

    def add_worker(self) -> None:
        self._workers.append(Worker())

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        del self._workers[:-1]

    def _show(self, review: Review) -> None:
        self.review = review
        left_out = ", ".join(f"--{name}" for name in review.left_out)
        self._notices.show(self._draw_notices, self.explain(*review.errors), self._form.reword(left_out))

    def _draw_notices(self, errors: str, left_out: str) -> None:
        if errors:
            notice("error", errors, self._title)
        if left_out:
            notice(
                "info", f"{left_out}. They are kept for when they do.", "Left out, since they do not apply"
            )

    def _draw_pickers(self, kind: str, columns: list[str]) -> None:
        for name in COLUMNS[kind]:
            self._form.field(
                Option(name, "", "", "automatic", tuple(columns)), name.replace("_", " ").capitalize()
            )


def _lacks_columns(error: str) -> bool:
    """Tells whether no record has a known layout. Skipping is offered only if some have."""
    return " The columns are: " in error and "--skip_bad_rows" not in error
