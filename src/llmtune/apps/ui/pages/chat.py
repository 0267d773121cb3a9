"""Chats with a run beside its base."""

import asyncio
import functools
from collections.abc import Sequence
from pathlib import Path

from nicegui import ui
from nicegui.elements.mixins.text_element import TextElement
from starlette.datastructures import QueryParams

from llmtune.apps.ui.conversation import Conversation, Exchange
from llmtune.apps.ui.form import Form
from llmtune.apps.ui.jobs import FOLDER
from llmtune.apps.ui.pages.choices import choose_run, no_model_yet
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.settings import options_of
from llmtune.apps.ui.widgets import (
    Region,
    address,
    box,
    button,
    card,
    clean,
    empty,
    file_button,
    heading,
    notice,
    notices,
    pictures,
    reporting,
    text,
    waiting,
)
from llmtune.apps.ui.workers import Superseded, Worker
from llmtune.apps.ui.workspace import DATA, Workspace
from llmtune.core.config.command_options import DecodingOptions
from llmtune.core.config.requests import parse_request
from llmtune.core.file_names import PROCESSOR_FILES
from llmtune.data.images import decoding
from llmtune.errors import UsageError
from llmtune.runs import devices

FEEDBACK = f"{DATA}/feedback.jsonl"
_FINAL, _IDLE_SECONDS = "final", 600
_DECODING = {
    "max_new_tokens": "Length",
    "temperature": "Temperature",
    "top_p": "Top p",
    "top_k": "Top k",
    "repetition_penalty": "Repetition penalty",
    "seed": "Seed",
}


def draw(workspace: Workspace, query: QueryParams) -> None:
    def suits(run: Run) -> bool:
        return not run.gives_scores and (run.has_model or bool(run.checkpoints()))

    with heading("Chat", "Both models get the same chat. Your votes and corrections become training data."):
        run = choose_run(workspace, "/chat", query.get("run"), suits)
        versions = [*([_FINAL] if run.has_model else []), *run.checkpoints()] if run else []
        if run and versions:
            version = query["at"] if query.get("at") in versions else versions[0]
            choice = (
                ui.select(versions, label="Weights", value=version).props("outlined dense").classes("short")
            )
            choice.on_value_change(
                lambda event: ui.navigate.to(address("/chat", run=run.name, at=event.value))
            )
    if run and versions:
        _Chat(workspace, run, version)
    else:
        no_model_yet("forum", "chat with it")


class _Chat:
    def __init__(self, workspace: Workspace, run: Run, version: str) -> None:
        self._name = run.name if version == _FINAL else f"{run.name}/{version}"
        self._chat = Conversation(run.file(f"{FOLDER}/chat-{version}.json"), workspace.inside(FEEDBACK))
        self._workspace, self._images = workspace, list[str]()  # for the next message
        self._workers: list[Worker | None] = [None, None]
        self._replying: set[Worker] = set()
        self._is_stopped = False
        self._idle: asyncio.TimerHandle | None = None
        self._form = Form({}, lambda _: self._form.show_error())
        with box("pair names"):
            text(self._name, tag="h2")
            text("Base model", tag="h2")
        self._welcome, self._turns = Region(), box("stack")
        with self._turns:
            for turn in self._chat.turns:
                self._draw_turn(turn)
        with card(classes="composer"):
            self._attached = Region()
            with box("spread nowrap"):
                self._input = ui.textarea(
                    placeholder="Write a message. Enter sends it, and Shift+Enter starts a line."
                )
                self._input.props("outlined dense autogrow autofocus aria-label=Message").classes("grow")
                self._input.on(
                    "keydown.enter.exact",
                    reporting(self._send),
                    js_handler="e => { if (!e.isComposing) { e.preventDefault(); emit(); } }",
                )
                if any(workspace.inside(f"{self._name}/{name}").exists() for name in PROCESSOR_FILES):
                    file_button("Add an image", "image", self._attach, decoding.MOST_BYTES, "bare")
                self._sending = button("Send", self._send, "send", "primary")
                self._stopping = button("Stop", self._stop, "stop")
                self._clearing = button("Clear the chat", self._clear, "delete_sweep", "bare")
            with ui.expansion("Decoding").classes("fold") as self._decoding, box("fields"):
                for name, label in _DECODING.items():
                    self._form.field(options_of(DecodingOptions)[name], label)
        self._set_busy(False)
        ui.context.client.on_delete(self._unload)

    def _set_busy(self, is_busy: bool) -> None:
        self._sending.visible = not is_busy
        self._stopping.visible = is_busy
        self._clearing.enabled = not is_busy
        self._welcome.show(None if self._chat.turns else _welcome)

    async def _attach(self, file: ui.upload.FileUpload) -> None:
        self._images.append(await asyncio.to_thread(self._workspace.add_image, await file.read(), file.name))
        self._attached.show(self._draw_images, tuple(self._images))

    def _draw_images(self, names: Sequence[str]) -> None:
        files = filter(Path.is_file, (self._workspace.inside(f"{DATA}/{name}") for name in names))
        pictures([decoding.thumbnail(decoding.decode(file.read_bytes(), file.name)) for file in files])

    def _draw_turn(self, turn: Exchange) -> list[tuple[TextElement, Region]]:
        """Returns each side's text, and the place below it."""
        sides = []
        with box("turn"):
            self._draw_images(turn.images)
            text(turn.prompt, "asked lines")
            with box("pair"):
                for side, owner in enumerate((self._name, "Base model")):
                    with box("card reply"):
                        text(owner, "faint small narrow-only")
                        sides.append((text(turn.replies[side], "lines"), Region("stack tight")))
            votes = Region("actions")
        if any(turn.replies):
            self._offer_votes(turn, votes)
        self._votes = votes
        return sides

    def _offer_votes(self, turn: Exchange, votes: Region) -> None:
        def prefer(reply: str) -> None:
            self._chat.prefer(turn, reply)
            votes.show(draw, reply)

        async def correct() -> None:
            def save() -> None:
                prefer(written.value)
                dialog.close()

            with (
                ui.dialog() as dialog,
                card("Correct the reply", "Write what the model should have said.", "dialog"),
            ):
                written = ui.textarea(value=turn.replies[0]).props(
                    'outlined autogrow autofocus aria-label="Better reply"'
                )
                with box("actions end"):
                    button("Cancel", dialog.close)
                    button("Save", save, kind="primary")
            await dialog
            dialog.delete()

        def draw(chosen: str | None) -> None:
            if chosen is not None:
                sides = dict(
                    zip(turn.replies, ("Your vote for the run", "Your vote for the base"), strict=True)
                )
                notice(
                    "good",
                    "" if chosen in sides else chosen,
                    f"{sides.get(chosen, 'Your correction')} is in {FEEDBACK}.",
                )
                return
            can_vote = all(turn.replies) and turn.replies[0].strip() != turn.replies[1].strip()
            for side, label in enumerate(("The run's is better", "The base's is better")):
                # sft would learn to end where an unfinished reply was cut.
                vote = button(label, functools.partial(prefer, turn.replies[side]), "thumb_up_off_alt")
                vote.enabled = can_vote and turn.is_whole[side]
            button("Correct", correct, "edit")
            if not all(turn.is_whole):
                text("An unfinished reply can only be corrected.", "faint small")

        votes.show(draw, turn.chosen)

    async def _send(self) -> None:
        if not self._sending.visible or not self._input.value.strip():
            return
        try:
            parse_request("load", {"model_name_or_path": self._name, **self._form.values})
        except UsageError as error:
            self._decoding.open()
            self._form.show_error(str(error))
            return
        self._chat.turns.append(turn := Exchange(self._input.value, images=self._images))
        self._input.value, self._images, self._is_stopped = "", [], False
        self._attached.show()
        with self._turns:
            sides = self._draw_turn(turn)
        self._set_busy(True)
        ui.run_javascript("setTimeout(() => scrollTo(0, document.body.scrollHeight), 100)")
        if self._idle:
            self._idle.cancel()
        try:
            await asyncio.gather(*(self._reply(turn, side, *widgets) for side, widgets in enumerate(sides)))
        finally:
            self._chat.save()
        self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._unload)
        if not self._turns.is_deleted:
            self._set_busy(False)
            if any(turn.replies):
                self._offer_votes(turn, self._votes)

    async def _reply(self, turn: Exchange, side: int, label: TextElement, below: Region) -> None:
        def on_piece(piece: str) -> None:
            turn.replies[side] += piece
            label.text = clean(turn.replies[side])
            below.show()

        try:
            worker = await self._loaded(side, below)
            if self._is_stopped:
                raise Superseded
            below.show(waiting, "Replying…")
            self._replying.add(worker)
            messages = self._chat.messages(turn, Path(DATA))
            turn.replies[side], turn.is_whole[side] = await worker.call(
                "reply", messages, self._form.values, on_piece=on_piece
            )
            label.text = clean(turn.replies[side])
            below.show(notices, "warning", worker.warnings)
        except UsageError as error:
            below.show(notice, "error", str(error))
        except Superseded:
            below.show(
                text, "Stopped." if self._is_stopped else "Stopped, to make room for a job.", "faint small"
            )

    async def _loaded(self, side: int, below: Region) -> Worker:
        if (worker := self._workers[side]) and not worker.is_closed:
            return worker
        free = await asyncio.to_thread(devices.free_gpus)
        is_crowded_out = not free and len(await asyncio.to_thread(devices.gpus)) > 0
        below.show(
            waiting,
            "Loading the model on the CPU, because the GPUs are taken…"
            if is_crowded_out
            else "Loading the model…",
        )
        self._workers[side] = worker = Worker(has_weights=True)
        try:
            await worker.call("load", self._name, side == 1, free[side % len(free)] if free else None)
        except UsageError:
            worker.close()
            raise
        return worker

    def _stop(self) -> None:
        self._is_stopped = True
        for worker in filter(None, self._workers):
            worker.interrupt() if worker in self._replying else worker.close()

    def _clear(self) -> None:
        self._chat.turns.clear()
        self._images.clear()
        self._attached.show()
        self._chat.save()
        self._turns.clear()
        self._set_busy(False)

    def _unload(self) -> None:
        for worker in filter(None, self._workers):
            worker.close()


def _welcome() -> None:
    with empty(
        "forum",
        "Ask both models something",
        f"Votes are saved in {FEEDBACK}, which dpo, kto and sft take as it is.",
    ):
        pass
