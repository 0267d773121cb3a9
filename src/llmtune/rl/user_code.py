"""Imports and calls the user's Python: reward functions, metrics, tools and environments."""

import asyncio
import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from llmtune.errors import UsageError, did_you_mean
from llmtune.training import signals

Given = str | Callable[..., Any]  # FILE.py:NAME, or the thing itself
Modules = dict[Path, ModuleType]  # the files that have been imported, so that none runs twice


def label_of(given: Given) -> str:
    """Names a function or a class in logs and results."""
    return (
        given.rpartition(":")[2]
        if isinstance(given, str)
        else getattr(given, "__name__", type(given).__name__)
    )


def load(given: Given, modules: Modules, flag: str) -> Callable[..., Any]:
    if not isinstance(given, str):
        return given
    file, _, name = given.rpartition(":")
    if (path := Path(file).resolve()) not in modules:
        with importing_beside([given]):
            modules[path] = _run_file(file, given, flag)
    if not callable(found := getattr(modules[path], name, None)):
        raise UsageError(f"{flag}: {file} has no function {name}.{did_you_mean(name, vars(modules[path]))}")
    return found


@contextmanager
def importing_beside(given: Iterable[Given]) -> Iterator[None]:
    """Lets the user's files import those beside them, but only while their code runs."""
    added = [str(Path(each.rpartition(":")[0]).resolve().parent) for each in given if isinstance(each, str)]
    sys.path.extend(added)
    try:
        yield
    finally:
        for entry in added:
            del sys.path[-1 - sys.path[::-1].index(entry)]


def wait_for(awaitable: Awaitable[Any]) -> Any:
    loop = _event_loop(os.getpid())
    task = asyncio.ensure_future(awaitable, loop=loop)
    with ThreadPoolExecutor(1) as pool:
        try:
            if _runs_a_loop():  # as a notebook does, so ours needs another thread
                return pool.submit(loop.run_until_complete, task).result()
            return loop.run_until_complete(task)
        finally:
            loop.call_soon_threadsafe(task.cancel)


def describe(error: BaseException) -> str:
    what = (
        f"it called sys.exit({error})"
        if isinstance(error, SystemExit)
        else f"{type(error).__name__}: {error}"
    )
    return what + place_of(error)


def place_of(error: BaseException) -> str:
    """Names the last line of the user's code that the error passed through."""
    ours = (str(Path(__file__).parent), signals.__file__)
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)
    ]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def _run_file(file: str, spec: str, flag: str) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"llmtune_reward_{Path(file).stem}", file)
    if not (found and found.loader and Path(file).is_file()):
        raise UsageError(f"{flag} {spec} must be FILE.py:NAME, with a file that exists.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{flag} cannot import {file}: {describe(error)}") from error
    return module


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop serves all calls, because semaphores and clients stay bound to their first."""
    return asyncio.new_event_loop()


def _runs_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
