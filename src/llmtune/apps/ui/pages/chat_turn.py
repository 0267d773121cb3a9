"""Shows one turn of a chat, and takes a vote on it or a correction."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nicegui import ui

from llmtune.apps.ui.chat_session import FEEDBACK, ChatSession
from llmtune.apps.ui.conversation import Answer, Exchange
from llmtune.apps.ui.messages import reword
from llmtune.apps.ui.widgets import Region, box, button, card, clean, notice, notices, pictures, text, waiting
from llmtune.apps.ui.workspace import DATA, Workspace
from llmtune.data.images import decoding
from llmtune.errors import UsageError

DECODING_LABELS = {
    "max_new_tokens": "Length",
    "temperature": "Temperature",
    "top_p": "Top p",
    "top_k": "Top k",
    "repetition_penalty": "Repetition penalty",
    "seed": "Seed",
}


class TurnView:
    def __init__(
        self, workspace: Workspace, session: ChatSession, turn: Exchange, focus_message: Callable[[], Any]
    ) -> None:
        self._session, self._turn, self._focus_message = session, turn, focus_message
        self._state: tuple[Any, ...] = ()
        self._sides = []
        self._draft: tuple[str, str] | None = None  # of a correction, with its reasoning
        with box("turn"):
            draw_images(workspace, turn.images)
            text(turn.prompt, "asked lines")
            with box("pair"):
                for owner in (session.model, "Base model"):
                    with box("card reply"):
                        text(owner, "faint small narrow-only")
                        with ui.expansion("Reasoning").classes("fold") as fold:
                            reasoning = text("", "faint lines")
                        self._sides.append((fold, reasoning, text("", "lines"), Region("stack tight")))
            self._votes = Region("actions").props("tabindex=-1")

    def show(self, turn: Exchange) -> None:
        is_pending = turn is self._session.pending
        activities = self._session.activities if is_pending else ["", ""]
        if (state := (*turn.replies, *activities, is_pending, turn.chosen, turn.continued)) == self._state:
            return
        self._turn, self._state = turn, state
        for side, reply, activity in zip(self._sides, turn.replies, activities, strict=True):
            fold, reasoning, answer, below = side
            answer.text, reasoning.text = clean(reply.text), clean(reply.reasoning)
            fold.visible = bool(reply.reasoning)
            if activity:
                below.show(None if reply.text else waiting, activity)
            else:
                below.show(_draw_ending, reply)
        if turn.chosen is not None:
            self._votes.show(self._draw_choice, turn.chosen, turn.continued in (None, turn.chosen))
        elif any(reply.text.strip() for reply in turn.replies) and not is_pending:
            self._votes.show(self._draw_votes)

    def _draw_votes(self) -> None:
        if not self._turn.is_prompt_known:
            text("This turn takes no vote, because what the models saw was not recorded.", "faint small")
            return
        for side, label in enumerate(("The run's is better", "The base's is better")):
            vote = button(label, functools.partial(self._vote, side), "thumb_up_off_alt")
            vote.enabled = self._turn.can_win(side)
        button("Correct", self._correct, "edit")
        if not all(reply.is_whole for reply in self._turn.replies):
            text("An unfinished reply can only be corrected.", "faint small")

    def _draw_choice(self, chosen: str, is_continued: bool) -> None:
        run, base = self._turn.replies
        votes = {run.text: "Your vote for the run", base.text: "Your vote for the base"}
        title = f"{votes.get(chosen, 'Your correction')} is in {FEEDBACK}."
        later = "" if is_continued else " The chat had gone on from another reply, and still does."
        notice("good", "" if chosen in votes else chosen, title + later)
        button("Take back", self._take_back, "undo")

    def _vote(self, side: int) -> None:
        self._session.conversation.vote(self._turn, side)
        self._refocus()

    def _take_back(self) -> None:
        if (chosen := self._turn.chosen) and all(chosen != reply.text for reply in self._turn.replies):
            self._draft = chosen, self._turn.chosen_reasoning
        if not self._session.conversation.take_back(self._turn):
            ui.notify(f"{FEEDBACK} no longer has that record, and is left as it is.")
        self._refocus()

    async def _correct(self) -> None:
        def save() -> None:
            try:
                self._session.conversation.correct(self._turn, better.value, reasoning.value)
            except UsageError as error:
                better.error = clean(error)
            else:
                dialog.close()

        run = self._turn.replies[0]
        draft, draft_reasoning = self._draft or (run.text, run.reasoning)
        with (
            ui.dialog().props("persistent no-refocus") as dialog,
            card("Correct the reply", "Write what the model should have said.", "dialog"),
        ):
            reasoning = ui.textarea("Reasoning", value=draft_reasoning).props("outlined autogrow")
            reasoning.visible = any(reply.reasoning for reply in self._turn.replies)
            better = ui.textarea("Better reply", value=draft).props("outlined autogrow autofocus")
            with box("actions end"):
                button("Cancel", dialog.close)
                button("Save", save, kind="primary")
        await dialog
        if not dialog.is_deleted:  # as it is with its tab
            self._draft = better.value, reasoning.value
            dialog.delete()
            self._refocus()

    def _refocus(self) -> None:
        """The button that had the focus is gone. After an earlier turn, Tab goes on from that turn."""
        if self._turn.continued is None:
            self._focus_message()
        else:
            ui.run_javascript(f"getHtmlElement({self._votes.id})?.focus({{preventScroll: true}})")


def draw_images(workspace: Workspace, names: Sequence[str]) -> None:
    files = filter(Path.is_file, (workspace.inside(f"{DATA}/{name}") for name in names))
    pictures([decoding.thumbnail(decoding.decode(file.read_bytes(), file.name)) for file in files])


def _draw_ending(reply: Answer) -> None:
    if reply.note:
        text(reply.note, "faint small")
    if reply.error:
        notice("error", reword(reply.error, DECODING_LABELS.get))
    notices("warning", (reword(warning, DECODING_LABELS.get) for warning in reply.warnings))
