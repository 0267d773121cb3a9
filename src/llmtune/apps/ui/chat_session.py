"""Has a run and its base reply. The tabs on one chat share a session, and so its models and its replies."""

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtune.apps.ui.conversation import STOPPED, Answer, Conversation, Exchange
from llmtune.apps.ui.jobs import FOLDER
from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.workers import Superseded, Worker
from llmtune.apps.ui.workspace import DATA, Workspace
from llmtune.errors import UsageError
from llmtune.runs import devices

FEEDBACK, FINAL = f"{DATA}/feedback.jsonl", "final"
_IDLE_SECONDS = 600
_SECONDS_BETWEEN_DRAWS = 0.2  # a draw for each token would leave a browser far behind a fast model
_LOADING, _REPLYING = "Loading the model…", "Replying…"


class ChatSession:
    def __init__(self, model: str, file: Path, feedback: Path) -> None:
        self.model, self.conversation = model, Conversation(file, feedback, self._tell_tabs)
        self.pending: Exchange | None = None  # the turn that the models are replying to
        self.activities = ["", ""]  # what each of them is doing about it
        self._tabs: list[Callable[[], None]] = []
        self._workers: list[Worker | None] = [None, None]
        self._is_stopped = False
        self._idle: asyncio.TimerHandle | None = None

    @property
    def turns(self) -> list[Exchange]:
        pending, stored = self.pending, self.conversation.transcript.turns
        return [pending if pending and turn.id == pending.id else turn for turn in stored]

    def join(self, on_change: Callable[[], None]) -> None:
        self._tabs.append(on_change)

    def leave(self, on_change: Callable[[], None]) -> None:
        self._tabs.remove(on_change)
        if not self._tabs:
            self.stop()
            self._unload()

    def send(self, turn: Exchange, decoding: dict[str, Any]) -> asyncio.Task[None]:
        """Returns once the message is saved. The task ends with the replies."""
        self.conversation.add(turn)
        messages = self.conversation.messages(turn, Path(DATA))
        self.pending = replace(turn, replies=[Answer(), Answer()])
        self.activities, self._is_stopped = [_LOADING, _LOADING], False
        self._tell_tabs()
        return asyncio.create_task(self._answer(self.pending, messages, dict(decoding)))

    def stop(self) -> None:
        self._is_stopped = True
        for worker, activity in zip(self._workers, self.activities, strict=True):
            if worker and activity == _REPLYING:
                worker.interrupt()
            elif worker and activity:
                worker.close()

    async def _answer(self, turn: Exchange, *request: Any) -> None:
        if self._idle:
            self._idle.cancel()
        replies = asyncio.gather(self._reply(turn, 0, *request), self._reply(turn, 1, *request))
        try:
            while not replies.done():
                await asyncio.wait([replies], timeout=_SECONDS_BETWEEN_DRAWS)
                self._tell_tabs()
            await replies
        finally:
            self.pending = None
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._unload)
            self.conversation.save_replies(turn)

    async def _reply(self, turn: Exchange, side: int, *request: Any) -> None:
        def on_piece(piece: tuple[str, Any]) -> None:
            so_far, (field, addition) = turn.replies[side], piece
            turn.replies[side] = replace(so_far, **{field: getattr(so_far, field) + addition})

        try:
            worker = await self._loaded(side)
            if self._is_stopped:
                raise Superseded
            self._set_activity(side, _REPLYING)
            if not (ending := await worker.call("reply", *request, on_piece=on_piece)):
                raise Superseded
            turn.replies[side] = replace(turn.replies[side], **ending, warnings=tuple(worker.warnings))
        except UsageError as error:
            turn.replies[side] = replace(turn.replies[side], error=str(error))
        except Superseded:
            note = STOPPED if self._is_stopped else "Stopped, to make room for a job."
            turn.replies[side] = replace(turn.replies[side], note=note)
        self._set_activity(side, "")

    async def _loaded(self, side: int) -> Worker:
        if (worker := self._workers[side]) and not worker.is_closed:
            return worker
        self._workers[side] = worker = Worker(has_weights=True)
        free = await asyncio.to_thread(devices.free_gpus)
        if not free and len(await asyncio.to_thread(devices.gpus)) > 0:
            self._set_activity(side, "Loading the model on the CPU, because the GPUs are taken…")
        try:
            await worker.call("load", self.model, side == 1, free[side % len(free)] if free else None)
        except UsageError:
            worker.close()
            raise
        return worker

    def _set_activity(self, side: int, activity: str) -> None:
        self.activities[side] = activity
        self._tell_tabs()

    def _tell_tabs(self) -> None:
        for on_change in self._tabs:
            on_change()

    def _unload(self) -> None:
        for worker in filter(None, self._workers):
            worker.close()


_sessions: weakref.WeakValueDictionary[tuple[Path, float], ChatSession] = weakref.WeakValueDictionary()


def session_for(workspace: Workspace, run: Run, version: str) -> ChatSession:
    """A run that has been started again has other weights, and so gets a new session."""
    file = run.file(f"{FOLDER}/chat-{version}.json")
    if session := _sessions.get(key := (file, run.changed)):
        session.conversation.read()
        return session
    model = run.name if version == FINAL else f"{run.name}/{version}"
    _sessions[key] = session = ChatSession(model, file, workspace.inside(FEEDBACK))
    return session
