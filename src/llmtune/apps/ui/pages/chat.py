"""Chats with a run beside its base."""

import asyncio

from nicegui import ui
from starlette.datastructures import QueryParams

from llmtune.apps.ui.chat_session import FEEDBACK, FINAL, ChatSession, session_for
from llmtune.apps.ui.conversation import Exchange
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.pages.chat_turn import DECODING_LABELS, TurnView, draw_images
from llmtune.apps.ui.pages.choices import choose_run, no_model_yet
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import options_of
from llmtune.apps.ui.widgets import (
    Region,
    address,
    box,
    button,
    card,
    confirm,
    empty,
    file_button,
    heading,
    reporting,
    text,
)
from llmtune.apps.ui.workspace import Workspace
from llmtune.core.config.command_options import DecodingOptions
from llmtune.core.config.requests import parse_request
from llmtune.core.file_names import PROCESSOR_FILES
from llmtune.data.images import decoding
from llmtune.errors import UsageError

# The page stays at its end as it grows, unless the user has scrolled up from there.
_FOLLOW_THE_END = """{
history.scrollRestoration = "manual";
const root = document.documentElement;
let follows = true, top = scrollY;
const look = () => {
  follows = scrollY + innerHeight > root.scrollHeight - 8 || (follows && scrollY >= top);
  top = scrollY;
};
window.followChat = () => { follows = true; scrollTo(0, root.scrollHeight); top = scrollY; };
addEventListener("scroll", look);
new ResizeObserver(() => { look(); follows && followChat(); }).observe(document.querySelector(".page"));
}"""


def draw(workspace: Workspace, query: QueryParams) -> None:
    def suits(run: Run) -> bool:
        return not run.gives_scores and (run.has_model or bool(run.checkpoints()))

    with heading("Chat", "Both models get the same chat. Your votes and corrections become training data."):
        run = choose_run(workspace, "/chat", query.get("run"), suits)
        versions = [*([FINAL] if run.has_model else []), *run.checkpoints()] if run else []
        if run and versions:
            version = query["at"] if query.get("at") in versions else versions[0]
            choice = (
                ui.select(versions, label="Weights", value=version).props("outlined dense").classes("short")
            )
            choice.on_value_change(
                lambda event: ui.navigate.to(address("/chat", run=run.name, at=event.value))
            )
    if run and versions:
        _Chat(workspace, session_for(workspace, run, version))
    else:
        no_model_yet("forum", "chat with it")


class _Chat:
    def __init__(self, workspace: Workspace, session: ChatSession) -> None:
        self._workspace, self._session, self._conversation = workspace, session, session.conversation
        self._images: list[str] = []  # for the next message
        self._views: dict[str, TurnView] = {}  # by the turn's id
        values = dict(self._conversation.transcript.decoding)
        self._form = Form(values, lambda _: self._check_decoding(), self._conversation.save_decoding)
        with box("pair names"):
            text(session.model, tag="h2")
            text("Base model", tag="h2")
        self._welcome, self._turns = Region(), box("stack")
        with card(classes="composer"):
            self._draw_composer()
        self._check_decoding()
        self._show()
        session.join(self._show)
        ui.context.client.on_delete(lambda: session.leave(self._show))
        ui.run_javascript(_FOLLOW_THE_END)

    def _draw_composer(self) -> None:
        self._attached = Region()
        with box("spread nowrap"):
            self._input = ui.textarea(placeholder="Write a message. Shift+Enter starts a line.")
            self._input.props("outlined dense autogrow autofocus aria-label=Message").classes("grow")
            self._input.on(
                "keydown.enter.exact",
                reporting(self._send),
                js_handler="e => { if (!e.isComposing) { e.preventDefault(); emit(); } }",
            )
            files = (self._workspace.inside(f"{self._session.model}/{name}") for name in PROCESSOR_FILES)
            if any(file.exists() for file in files):
                file_button("Add an image", "image", self._attach, decoding.MOST_BYTES, "bare")
            self._sending = button("Send", self._send, "send", "primary")
            self._stopping = button("Stop", self._stop, "stop")
            self._clearing = button("Clear the chat", self._clear, "delete_sweep", "bare")
        with ui.expansion("Decoding").classes("fold") as self._decoding, box("fields"):
            for name, label in DECODING_LABELS.items():
                self._form.field(options_of(DecodingOptions)[name], label)

    def _show(self) -> None:
        turns, is_busy = self._session.turns, bool(self._session.pending)
        if [turn.id for turn in turns[: len(self._views)]] != list(self._views):
            self._turns.clear()
            self._views.clear()
        for turn in turns:
            if turn.id not in self._views:
                with self._turns:
                    self._views[turn.id] = TurnView(self._workspace, self._session, turn, self._focus)
            self._views[turn.id].show(turn)
        self._sending.visible, self._stopping.visible = not is_busy, is_busy
        self._clearing.enabled = bool(turns) and not is_busy
        self._welcome.show(None if turns else self._draw_welcome, bool(self._conversation.transcript.cleared))

    def _draw_welcome(self, can_restore: bool) -> None:
        advice = f"Votes are saved in {FEEDBACK}, which dpo, kto and sft take as it is."
        with empty("forum", "Ask both models something", advice):
            if can_restore:
                button("Bring the chat back", self._restore, "undo")

    def _focus(self) -> None:
        self._input.run_method("focus")

    def _check_decoding(self) -> bool:
        try:
            parse_request("load", {"model_name_or_path": self._session.model, **self._form.values})
        except UsageError as error:
            self._decoding.open()
            self._form.show_error(str(error))
            return False
        self._form.show_error()
        return True

    async def _attach(self, file: ui.upload.FileUpload) -> None:
        self._images.append(await asyncio.to_thread(self._workspace.add_image, await file.read(), file.name))
        self._attached.show(draw_images, self._workspace, tuple(self._images))

    async def _send(self) -> None:
        if self._session.pending or not self._input.value.strip() or not self._check_decoding():
            return
        replying = self._session.send(Exchange(self._input.value, self._images), self._form.values)
        self._input.value, self._images = "", []
        self._attached.show()
        self._focus()
        ui.run_javascript("followChat()")
        await replying

    def _stop(self) -> None:
        self._session.stop()
        self._focus()

    async def _clear(self) -> None:
        consequence = f"You can bring it back until you send the next message. Your votes stay in {FEEDBACK}."
        if await confirm("Clear the chat?", consequence, "Clear"):
            self._conversation.clear()
            self._focus()

    def _restore(self) -> None:
        self._conversation.restore()
        self._focus()
