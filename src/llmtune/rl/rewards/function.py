"""Uses a Python function as the reward, and calls it as trl does."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from transformers import TrainerState

from llmtune.data.formats.media import IMAGE_COLUMNS, as_parts, images_in, with_images
from llmtune.data.images.decoding import decode
from llmtune.data.readers.records import plain_name
from llmtune.errors import RewardError, Stopped
from llmtune.generation.completion import Completion
from llmtune.rl import user_code
from llmtune.training import signals


class RewardFunction:
    def __init__(
        self,
        given: user_code.Given,
        modules: user_code.Modules,
        timeout: float | None = None,
        flag: str = "--reward_function",
    ) -> None:
        self._given, self._function = given, user_code.load(given, modules, flag)
        self.label = user_code.label_of(given)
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
            with user_code.importing_beside([self._given]), signals.interruptible(self._timeout):
                result = self._function(**arguments)
                result = user_code.wait_for(result) if inspect.isawaitable(result) else result
                return list(result) if isinstance(result, Iterator) else result  # a generator runs only now
        except Stopped:
            raise
        except signals.TimedOut as error:
            raise RewardError(
                f"{self._title} took longer than --reward_timeout "
                f"{self._timeout:g}{user_code.place_of(error)}."
            ) from None
        except (Exception, SystemExit) as error:  # the user's code can fail in any way
            raise RewardError(f"{self._title} failed: {user_code.describe(error)}") from error


def _arguments(completions: Sequence[Completion], state: TrainerState) -> dict[str, Any]:
    def log_extra(column: str, values: Sequence[Any]) -> None:
        for completion, value in zip(completions, values, strict=True):
            completion.notes[column] = value

    def log_metric(name: str, value: float) -> None:
        for completion in completions:
            completion.metrics[name] = float(value)

    opened = functools.cache(lambda file: decode(Path(file).read_bytes(), f"The image {file}"))
    records, prompts, replies = [], [], []
    for completion in completions:
        messages, reply = (
            with_images(completion.prompt.messages, opened),
            {"role": "assistant", "content": completion.text},
        )
        records.append(_with_opened_images(completion.prompt.columns, images_in(messages)))
        prompts.append(
            messages[-1]["content"] if completion.prompt.is_text else list(map(as_parts, messages))
        )
        replies.append(completion.text if completion.prompt.is_text else completion.messages or [reply])
    columns = {name: [each.get(name) for each in records] for name in set().union(*records) - {"prompt"}}
    if completions[0].environment is not None:
        columns["environments"] = [completion.environment for completion in completions]
    return columns | {
        "prompts": prompts,
        "completions": replies,
        "completion_ids": [list(completion.ids) for completion in completions],
        "trainer_state": state,
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


def _with_opened_images(record: dict[str, Any], images: list[Any]) -> dict[str, Any]:
    """As in trl, a function gets PIL images: one for a column that has one, and otherwise a list."""
    names = [name for name in record if images and record[name] and plain_name(name) in IMAGE_COLUMNS]
    is_one = len(images) == 1
    return record | {name: images[0] if is_one and plain_name(name) != "images" else images for name in names}
