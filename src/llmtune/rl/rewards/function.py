"""Uses a Python function as the reward, and calls it as trl does."""

import asyncio
import functools
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import TrainerState

from llmtune.errors import RewardError, Stopped, UsageError, did_you_mean
from llmtune.generation.completion import Completion
from llmtune.training import signals


def function_label(given: str | Callable[..., Any]) -> str:
    """Names a function in logs and results."""
    return (
        given.rpartition(":")[2]
        if isinstance(given, str)
        else getattr(given, "__name__", type(given).__name__)
    )


class RewardFunction:
    def __init__(
        self,
        given: str | Callable[..., Any],
        modules: dict[Path, ModuleType],
        timeout: float | None = None,
        flag: str = "--reward_function",
    ) -> None:
        """`modules` are the files that have been imported, so that none runs twice."""
        self._folder = Path(given.rpartition(":")[0]).resolve().parent if isinstance(given, str) else None
        with _importing_from(self._folder):
            self._function = _import(given, modules, flag) if isinstance(given, str) else given
        self.label = function_label(given)
        self.name = given if isinstance(given, str) else self.label
        self._title = f"The {flag.removeprefix('--').replace('_', ' ')} {self.name}"
        self._timeout, parameters = timeout, inspect.signature(self._function).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        self.keywords = None if takes_all else tuple(parameters)

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> list[float | None]:
        arguments = _arguments(completions, state)
        if self.keywords is not None:
            arguments = {name: value for name, value in arguments.items() if name in self.keywords}
        result = self._run(arguments)
        try:
            if isinstance(
                result, Mapping | Set | str | bytes
            ):  # these iterate, but not over rewards in order
                raise TypeError(f"it returned a {type(result).__name__}")
            scores = [None if score is None else float(score) for score in result]
        except (TypeError, ValueError, RuntimeError) as error:
            raise RewardError(f"{self._title} must return a list of numbers: {error}.") from None
        if len(scores) != len(completions):
            raise RewardError(
                f"{self._title} returned {len(scores)} rewards for {len(completions)} "
                "completions. It must return one for each."
            )
        return scores

    def _run(self, arguments: dict[str, Any]) -> Any:
        try:
            with _importing_from(self._folder), signals.interruptible(self._timeout):
                result = self._function(**arguments)
                result = _wait_for(result) if inspect.isawaitable(result) else result
                return list(result) if isinstance(result, Iterator) else result  # a generator runs only now
        except Stopped:
            raise
        except signals.TimedOut as error:
            raise RewardError(
                f"{self._title} took longer than --reward_timeout {self._timeout:g}{_place(error)}."
            ) from None
        except (Exception, SystemExit) as error:  # the user's code can fail in any way
            raise RewardError(f"{self._title} failed: {_describe(error)}") from error


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop serves all calls, because semaphores and clients stay bound to their first."""
    return asyncio.new_event_loop()


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    loop = _event_loop(os.getpid())
    task = asyncio.ensure_future(awaitable, loop=loop)
    with ThreadPoolExecutor(1) as pool:
        try:
            if _runs_a_loop():  # as a notebook does, so ours needs another thread
                return pool.submit(loop.run_until_complete, task).result()
            return loop.run_until_complete(task)
        finally:
            loop.call_soon_threadsafe(task.cancel)


def _runs_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _arguments(completions: Sequence[Completion], state: TrainerState) -> dict[str, Any]:
    def log_extra(column: str, values: Sequence[Any]) -> None:
        for completion, value in zip(completions, values, strict=True):
            completion.notes[column] = value

    def log_metric(name: str, value: float) -> None:
        for completion in completions:
            completion.metrics[name] = float(value)

    records = [completion.prompt.columns for completion in completions]
    prompts, replies = [], []
    for completion in completions:
        messages, reply = list(completion.prompt.messages), {"role": "assistant", "content": completion.text}
        prompts.append(messages[-1]["content"] if completion.prompt.is_text else messages)
        replies.append(completion.text if completion.prompt.is_text else [reply])
    return {name: [each.get(name) for each in records] for name in set().union(*records) - {"prompt"}} | {
        "prompts": prompts,
        "completions": replies,
        "completion_ids": [list(completion.ids) for completion in completions],
        "trainer_state": state,
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


@contextmanager
def _importing_from(folder: Path | None) -> Iterator[None]:
    """Lets a reward's file import the files beside it, but only while its code runs."""
    added = [str(folder)] if folder else []
    sys.path.extend(added)
    try:
        yield
    finally:
        for entry in added:
            del sys.path[-1 - sys.path[::-1].index(entry)]


def _import(spec: str, modules: dict[Path, ModuleType], flag: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    if (path := Path(file).resolve()) not in modules:
        modules[path] = _run_file(file, spec, flag)
    module = modules[path]
    if not callable(function := getattr(module, name, None)):
        raise UsageError(f"{flag}: {file} has no function {name}.{did_you_mean(name, vars(module))}")
    return function


def _run_file(file: str, spec: str, flag: str) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"llmtune_reward_{Path(file).stem}", file)
    if not (found and found.loader and Path(file).is_file()):
        raise UsageError(f"{flag} {spec} must be FILE.py:NAME, with a file that exists.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{flag} cannot import {file}: {_describe(error)}") from error
    return module


def _describe(error: BaseException) -> str:
    what = (
        f"it called sys.exit({error})"
        if isinstance(error, SystemExit)
        else f"{type(error).__name__}: {error}"
    )
    return what + _place(error)


def _place(error: BaseException) -> str:
    ours = (__file__, signals.__file__)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename not in ours]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
