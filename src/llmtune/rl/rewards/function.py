"""Uses a Python function as the reward, and calls it as trl does."""

import asyncio
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import TrainerState

from llmtune.errors import UsageError, did_you_mean
from llmtune.rl.rewards.base import Completion


class RewardFunction:
    def __init__(self, given: str | Callable[..., Any], modules: dict[Path, ModuleType]) -> None:
        """`modules` are the files that have been imported, so that none runs twice."""
        self._folder = Path(given.rpartition(":")[0]).resolve().parent if isinstance(given, str) else None
        with _importing_from(self._folder):
            self._function = _import(given, modules) if isinstance(given, str) else given
        self.name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        self._parameters = inspect.signature(self._function).parameters

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> list[float | None]:
        arguments = _arguments(completions, state)
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        try:
            with _importing_from(self._folder):
                result = self._function(**arguments)
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:  # the user's code can fail in any way
            raise UsageError(f"The reward function {self.name} failed: {_describe(error)}") from error
        try:
            scores = [None if score is None else float(score) for score in result]
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The reward function {self.name} must return a list of numbers: {error}."
            ) from None
        if len(scores) != len(completions):
            raise UsageError(
                f"The reward function {self.name} returned {len(scores)} rewards for {len(completions)} "
                "completions. It must return one for each."
            )
        return scores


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
        *messages, reply = completion.chat.messages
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


def _import(spec: str, modules: dict[Path, ModuleType]) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    if (path := Path(file).resolve()) not in modules:
        modules[path] = _run_file(file, spec)
    module = modules[path]
    if not callable(function := getattr(module, name, None)):
        raise UsageError(
            f"--reward_function: {file} has no function {name}.{did_you_mean(name, vars(module))}"
        )
    return function


def _run_file(file: str, spec: str) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"llmtune_reward_{Path(file).stem}", file)
    if not (found and found.loader and Path(file).is_file()):
        raise UsageError(f"--reward_function {spec} must be FILE.py:NAME, with a file that exists.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"--reward_function cannot import {file}: {_describe(error)}") from error
    return module


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f" ({place.filename}, line {place.lineno})" if place.filename != __file__ else ""
    return f"{type(error).__name__}: {error}{where}"
