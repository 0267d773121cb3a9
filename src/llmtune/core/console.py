"""Prints notices, summaries and progress. Users' text is never read as markup."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress, track
from transformers.utils.logging import set_tqdm_hook

from llmtune.core.redaction import redact
from llmtune.core.text import printable

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10

# accelerate imports DeepSpeed for any run, which then warns that it has no GPU.
logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))


def open_console() -> Console:
    # In a notebook, rich would make an output of each line. Plain text joins into one.
    return Console(
        markup=False,
        highlight=False,
        emoji=False,
        quiet=os.environ.get("RANK", "0") != "0",
        force_jupyter=False,
        force_terminal=False if Console().is_jupyter else None,
    )


def notebook_bar(total: int, done: int = 0) -> Any:
    """Shows a bar if this is a notebook. Unlike rich's and tqdm's, that of transformers needs no widgets."""
    if not Console().is_jupyter:
        return None
    from transformers.utils.notebook import NotebookProgressBar

    bar = NotebookProgressBar(total)
    bar.update(done)
    return bar


def say(text: str, style: str | None = None) -> None:
    open_console().print(printable(redact(text)), style=style, soft_wrap=True)


def show_summary(summary: Mapping[str, str]) -> None:
    width = max(map(len, summary)) + 2
    for name, text in summary.items():
        say(name.ljust(width) + text.replace("\n", "\n" + " " * width))


def counting(items: Iterable[Item], total: int) -> Iterator[Item]:
    """Wraps the items in a progress bar, on a terminal or in a notebook."""
    if bar := notebook_bar(total):
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done)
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


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", "yellow")
        else:
            say(record.getMessage(), "dim")


@contextmanager
def quiet() -> Iterator[None]:
    """Holds back the notices of work that is only tried out."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)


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
