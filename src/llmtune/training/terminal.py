"""Prints a run's notices, summary and progress. Users' text is never read as markup."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn, track
from rich.text import Text
from transformers import (
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.utils.logging import set_tqdm_hook

from llmtune.data.examples import Example
from llmtune.runs.outcome import results_in
from llmtune.runs.samples import describe, spans
from llmtune.secrecy import redact
from llmtune.text import printable
from llmtune.training import notebook

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10

# accelerate imports DeepSpeed for any run, which then warns that it has no GPU.
logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))


def _console() -> Console:
    # In a notebook, rich would make an output of each line. Plain text joins into one.
    plain: dict[str, Any] = (
        {"force_jupyter": False, "force_terminal": False} if notebook.is_notebook() else {}
    )
    return Console(
        markup=False, highlight=False, emoji=False, quiet=os.environ.get("RANK", "0") != "0", **plain
    )


def say(text: str, style: str | None = None) -> None:
    _console().print(printable(redact(text)), style=style, soft_wrap=True)


def show_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts)) + 2
    for name, text in facts.items():
        say(name.ljust(width) + text.replace("\n", "\n" + " " * width))


def show_samples(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> None:
    """Prints examples. Text with loss is in colour on a terminal, and is marked anywhere else."""
    console = _console()
    if not console.is_terminal or console.no_color:
        say(describe(examples, tokenizer))
        return
    has_targets = any(example.targets for example in examples)
    key = [("Loss falls on the text in green.\n\n", True)] if has_targets else []
    pieces = (*key, *spans(examples, tokenizer))
    parts = ((redact(text), "bold green" if has_loss else "") for text, has_loss in pieces)
    console.print(Text.assemble(*parts), soft_wrap=True)


def counting(items: Iterable[Item], total: int) -> Iterator[Item]:
    """Wraps the items in a progress bar, on a terminal or in a notebook."""
    if notebook.is_notebook():
        bar = notebook.Bar(total)
        for done, item in enumerate(items):
            bar.update(done, f"{done:,} of {total:,}")
            yield item
        bar.update(total, f"{total:,} of {total:,}")
    else:
        console = Console(stderr=True)
        yield from track(items, "", total, console=console, transient=True) if console.is_terminal else items


@contextmanager
def task(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that adds a share to a progress bar. A log gets a line now and then instead."""
    console, done, said_at = Console(stderr=True), 0.0, time.monotonic()
    say(f"{title}.", "dim")
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task_id = bar.add_task("", total=1)

        def advance(share: float) -> None:
            nonlocal done, said_at
            bar.update(task_id, completed=(done := done + share))
            if not console.is_terminal and time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                say(f"{title}: {done:.0%}", "dim")
                said_at = time.monotonic()

        yield advance


def in_one_line(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in results_in(metrics).items())


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", "yellow")
        else:
            say(record.getMessage(), "dim")


@contextmanager
def showing_notices() -> Iterator[None]:
    """Prints llmtune's log, unless the program has set up logging itself, and hides transformers' bars."""
    logger, handler = logging.getLogger("llmtune"), _Notices()
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(level or logging.INFO)
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(hook)
        logger.removeHandler(handler)
        logger.setLevel(level)


class ProgressDisplay(TrainerCallback):
    """Shows a bar on a terminal or in a notebook, and a line for each log anywhere else."""

    def __init__(self, headline: Sequence[str], plain: bool) -> None:
        self._headline = headline
        console = _console()
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            disable=plain or not console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=3600,  # a step can outlast the default of 30 seconds
        )
        self._task = self._bar.add_task("")
        self._began, self._first_step, self._status = 0.0, 0, ""
        self._is_in_notebook = notebook.is_notebook() and not plain

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._began, self._first_step = time.monotonic(), state.global_step
        self._bar.reset(self._task, total=state.max_steps, completed=state.global_step)
        self._bar.start()
        if self._is_in_notebook:
            self._notebook_bar = notebook.Bar(state.max_steps)
            self._notebook_bar.update(state.global_step, f"step {state.global_step}/{state.max_steps}")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._bar.update(self._task, completed=state.global_step)
        if self._is_in_notebook:
            self._notebook_bar.update(state.global_step, self._line(state))

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: Any,
    ) -> None:
        if "loss" in logs:
            self._status = "".join(f"{name} {logs[name]:.4f}  " for name in self._headline)
            self._status += f"{logs['tokens_per_second']:,.0f} tokens/s"
            self._bar.update(self._task, description=self._status)
            if self._is_in_notebook:
                self._notebook_bar.update(state.global_step, self._line(state))
            elif self._bar.disable:
                say(self._line(state))
        elif "train_loss" not in logs:
            line = f"step {state.global_step}/{state.max_steps}  {in_one_line(logs)}"
            self._bar.console.print(printable(line), soft_wrap=True)

    def _line(self, state: TrainerState) -> str:
        pace = (time.monotonic() - self._began) / max(state.global_step - self._first_step, 1)
        left = timedelta(seconds=round(pace * (state.max_steps - state.global_step)))
        return f"step {state.global_step}/{state.max_steps}  {self._status}  {left} left"
