"""Uses a Python function as the reward, and calls it as trl or verl does."""

import functools
import inspect
import json
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState

from llmtune.data.formats.media import IMAGE_COLUMNS, as_parts, images_in, with_images
from llmtune.data.images.decoding import decode
from llmtune.data.readers.records import plain_name
from llmtune.errors import RewardError
from llmtune.generation.completion import Completion
from llmtune.result import Reply
from llmtune.rewards.user_code import calling, verl
from llmtune.rewards.user_code.host import Host, Namespace, WorkerDied
from llmtune.rewards.user_code.tags import mentions_think_tag

logger = logging.getLogger(__name__)


@dataclass
class _Scores:
    rewards: list[float | None]
    notes: list[dict[str, Any]]  # for each completion
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Function:
    """Its public methods are the jobs that the host runs."""

    code: calling.CodeSpec
    flag: str
    title: str
    timeout: float | None

    def load(self, namespace: Namespace) -> Callable[..., Any]:
        function = calling.load(self.code, namespace.modules, self.flag)
        return verl.as_trl_reward(function) if verl.is_for_verl(function) else function

    def keywords(self, namespace: Namespace) -> tuple[str, ...] | None:
        return calling.keywords_of(self.load(namespace))

    def reads_tags(self, namespace: Namespace) -> bool:
        """verl gives a function all of the text."""
        function = self.load(namespace)
        return getattr(function, "__module__", None) == verl.__name__ or mentions_think_tag(function)

    def score(
        self, namespace: Namespace, arguments: dict[str, Any], environments: Sequence[int | None]
    ) -> _Scores:
        scores = _Scores([], [{} for _ in environments], {})

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for notes, value in zip(scores.notes, values, strict=True):
                notes[column] = json.loads(json.dumps(value, default=str))  # the user's classes stay here

        def log_metric(name: str, value: float) -> None:
            scores.metrics[name] = float(value)

        arguments |= {"log_extra": log_extra, "log_metric": log_metric}
        if instances := [namespace.environments[index] for index in environments if index is not None]:
            arguments["environments"] = instances
        if "completion_reasoning" not in inspect.signature(self.load(namespace)).parameters:
            arguments.pop("completion_reasoning", None)  # `**kwargs` gets only what trl passes
        call = functools.partial(self.load(namespace), **_only(self.keywords(namespace), arguments))
        with calling.importing_beside([self.code]):
            result = calling.run(call, self.timeout, self.title)
        try:
            if isinstance(result, Mapping | Set | str | bytes):  # which iterate, but not over rewards
                raise TypeError(f"it returned a {type(result).__name__}")
            scores.rewards = [None if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError, RuntimeError) as error:
            raise RewardError(f"{self.title} must return a list of numbers: {error}.") from None
        return scores


class _GetReward(_Function):
    def load(self, namespace: Namespace) -> Callable[..., Any]:
        return lambda environments: [calling.wait_for(instance.get_reward()) for instance in environments]


class RewardFunction:
    _kind = _Function

    def __init__(
        self,
        code: calling.CodeSpec,
        host: Host,
        timeout: float | None,
        name: str | None = None,
        flag: str = "--reward_function",
    ) -> None:
        self.label = name or calling.label_of(code)
        self.name = name or (code if isinstance(code, str) else self.label)
        title = f"The {flag.removeprefix('--').replace('_', ' ')} {self.name}"
        self._host, self._function = host, self._kind(code, flag, title, timeout)
        self.keywords: tuple[str, ...] | None = self._ask(self._function.keywords)
        self._reads_tags: bool = self._ask(self._function.reads_tags)
        self._has_named_text = False

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> list[float | None]:
        arguments = _only(self.keywords, _arguments(completions, state, self._reads_tags))
        if "completions" in arguments:
            self._name_text(completions)
        environments = [completion.environment for completion in completions]
        scores: _Scores = self._ask(self._function.score, arguments, environments)
        if len(scores.rewards) != len(completions):
            raise RewardError(
                f"{self._function.title} returned {len(scores.rewards)} rewards for {len(completions)} "
                "completions. It must return one for each."
            )
        for completion, notes in zip(completions, scores.notes, strict=True):
            completion.notes.update(notes)
            completion.metrics.update(scores.metrics)
        return scores.rewards

    def _name_text(self, completions: Sequence[Completion]) -> None:
        """Says once which text the function gets, if the template's reasoning makes that a choice."""
        if self._has_named_text or all(completion.has_own_tags for completion in completions):
            return
        self._has_named_text = True
        if self._reads_tags:
            logger.info("%s gets whole completions, with any reasoning and its tags.", self._function.title)
        else:
            logger.info(
                "%s gets the answers without any reasoning, because its code does not mention <think>.",
                self._function.title,
            )

    def _ask(self, job: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._host.call(job, *arguments)
        except WorkerDied as error:
            raise RewardError(f"{self._function.title} failed: {error}") from None


class EnvironmentReward(RewardFunction):
    """Asks each completion's environment for its reward."""

    _kind = _GetReward


def _only(keywords: Sequence[str] | None, arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if keywords is None or name in keywords}


def _arguments(completions: Sequence[Completion], state: TrainerState, reads_tags: bool) -> dict[str, Any]:
    opened = functools.cache(lambda file: decode(Path(file).read_bytes(), f"The image {file}"))
    records, prompts, replies = [], [], []
    for completion in completions:
        messages = with_images(completion.prompt.messages, opened)
        is_raw = reads_tags or completion.has_own_tags
        text = (completion.raw_text or completion.text) if is_raw else completion.text
        reply = Reply(text, completion.tool_calls or (), completion.reasoning).message
        records.append(_with_opened_images(completion.prompt.columns, images_in(messages)))
        prompts.append(
            messages[-1]["content"] if completion.prompt.is_text else list(map(as_parts, messages))
        )
        replies.append(text if completion.prompt.is_text else completion.messages or [reply])
    columns = {name: [record.get(name) for record in records] for name in set().union(*records) - {"prompt"}}
    return columns | {
        "prompts": prompts,
        "completions": replies,
        "completion_reasoning": [completion.reasoning or "" for completion in completions],
        "completion_ids": [list(completion.ids) for completion in completions],
        "trainer_state": state,
    }


def _with_opened_images(record: dict[str, Any], images: list[Any]) -> dict[str, Any]:
    """As in trl, a function gets PIL images: one for a column that has one, and otherwise a list."""
    names = [name for name in record if images and record[name] and plain_name(name) in IMAGE_COLUMNS]
    is_one = len(images) == 1
    return record | {name: images[0] if is_one and plain_name(name) != "images" else images for name in names}
