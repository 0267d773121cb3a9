"""Starts jobs from a page, and shows one that is not a training run."""

import asyncio
from collections.abc import Callable
from typing import Any

from nicegui import ui

from llmtune.apps.ui import workers
from llmtune.apps.ui.jobs import Job, State
from llmtune.apps.ui.widgets import Region, box, button, keep_up, log_view, notice, waiting
from llmtune.apps.ui.workspace import Workspace

QUEUED = "It starts by itself once the jobs before it have ended and its device is free."


async def start(workspace: Workspace, submit: Callable[[], None]) -> None:
    workers.close_all(only_with_weights=True)  # a chat would keep the job from its GPU
    await asyncio.to_thread(submit)
    workspace.forget()


def watch(
    job: Job,
    doing: str,
    show_result: Callable[[Job], None],
    explain: Callable[[str], str],
    concerns_the_page: Callable[[Job], bool] = bool,
) -> Callable[[], Any]:
    """Shows the job as it goes, and then its result or its explained error. Returns a way to look now."""

    def look() -> tuple[State | None, bool, str]:
        if (state := job.state()) and concerns_the_page(job):
            return state, job.wish() == "stop", job.log(state.log_start)
        return None, False, ""

    def draw(state: State, is_stopping: bool) -> None:
        if state.is_active and is_stopping:
            with box("card"):
                waiting("Stopping…")
        elif state.is_active:
            with box("card spread"):
                waiting(f"{doing}…" if state.status == "running" else f"Queued. {QUEUED}")
                with box("actions"):
                    if state.status == "queued":
                        button("Start now", lambda: job.ask("start"), "fast_forward")
                    button("Stop", lambda: job.ask("stop"), "stop")
        elif state.status == "done":
            show_result(job)
        elif state.status == "stopped":
            notice("info", "It was stopped before its end.")
        else:
            notice("error", explain(job.error(state)), "It failed")

    def show(found: tuple[State | None, bool, str]) -> None:
        state, is_stopping, printed = found
        outcome.show(draw if state else None, state, is_stopping)
        details.visible = bool(printed)
        log.show(log_view, printed)

    outcome = Region()
    with ui.expansion("Log").classes("card fold") as details:
        log = Region()
    details.visible = False
    return keep_up(look, show)
