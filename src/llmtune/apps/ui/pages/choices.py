"""Offers the models and the runs that a page can work on."""

from collections.abc import Callable

from nicegui import ui

from llmtune.apps.ui.run_state import Run
from llmtune.apps.ui.widgets import address, button, empty
from llmtune.apps.ui.workspace import Workspace

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # which a CPU can tune
_PUBLISHED = (FIRST_MODEL, "Qwen/Qwen3-0.6B", "Qwen/Qwen3-4B-Instruct-2507")


def models_in(workspace: Workspace, gives_scores: bool = False) -> list[str]:
    """Lists the finished runs and the folder's models, and for a language model also a few published ones."""
    runs = [run.name for run in workspace.runs() if run.has_model and run.gives_scores == gives_scores]
    contents = workspace.contents()
    return [*runs, *contents.reward_models] if gives_scores else [*runs, *contents.models, *_PUBLISHED]


def choose_run(workspace: Workspace, page: str, name: str | None, suits: Callable[[Run], bool]) -> Run | None:
    """Draws a choice among the runs that suit, which opens the page anew. By default it takes the newest."""
    runs = {run.name: run for run in workspace.runs() if suits(run)}
    chosen = workspace.run(name) if name else next(iter(runs.values()), None)
    if chosen:
        choice = ui.select(
            list(dict.fromkeys([*runs, chosen.name])), label="Run", value=chosen.name, with_input=True
        )
        choice.props("outlined dense").on_value_change(
            lambda event: ui.navigate.to(address(page, run=event.value))
        )
    return chosen


def no_model_yet(icon: str, purpose: str) -> None:
    with empty(
        icon, "There is no trained model yet", f"Once a run has saved its weights, you can {purpose} here."
    ):
        button("New run", lambda: ui.navigate.to("/new"), "add", "primary")
