"""Grades completions by all the metrics that `--metric` names, or else by the one that suits the data."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerState

from llmtune.core.config.stage_options import GradingConfig
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import PromptWithReference, Reference
from llmtune.errors import UsageError
from llmtune.generation.completion import Completion
from llmtune.rewards.function import RewardFunction
from llmtune.rewards.items import Case, Item
from llmtune.rewards.metrics.base import Grade, Metric
from llmtune.rewards.metrics.built_in import METRICS, ReferenceCheck, default_metrics, is_built_in
from llmtune.rewards.metrics.text import Text
from llmtune.rewards.user_code.calling import label_of
from llmtune.rewards.user_code.host import Host
from llmtune.rewards.weighted import require_finite

logger = logging.getLogger(__name__)

_ALWAYS = ("stop_rate", "completion_length")


def keys_of(config: GradingConfig) -> tuple[str, ...]:
    """Lists the results that are known before the data is read. The first is the main one."""
    named = (
        METRICS[spec].keys if is_built_in(spec) else (label_of(spec),) for spec in config.metric or ["text"]
    )
    return (*(key for keys in named for key in keys), *_ALWAYS)


class Suite:
    """An item's sums are named `source:key`. Each source has its own count, as it may not apply to all."""

    def __init__(self, config: GradingConfig, renderer: ChatRenderer) -> None:
        if twice := next((key for key in keys_of(config) if keys_of(config).count(key) > 1), None):
            raise UsageError(f"--metric gives two results that are called {twice}. Drop or rename one.")
        self._config, self._reader = config, ResponseReader(renderer)
        host = Host(config.metric)
        self._sources: list[Metric | RewardFunction] = [
            METRICS[spec](config, self._reader)
            if is_built_in(spec)
            else RewardFunction(spec, host, config.reward_timeout, flag="--metric")
            for spec in config.metric
        ]
        self.check = ReferenceCheck([source for source in self._sources if isinstance(source, Metric)])
        self.functions = [source for source in self._sources if isinstance(source, RewardFunction)]
        self.minor: Sequence[str] = ()  # the results that would mislead, and that tables leave out

    def fit(self, references: Sequence[Reference]) -> None:
        """Call this before a set is graded."""
        if references and not self._config.metric:
            chosen = default_metrics(references, self._config, self._reader)
            # Programs read the keys of the text metric, so they stay in the results.
            self.minor = () if any(isinstance(metric, Text) for metric in chosen) else Text.keys
            self._sources = [*chosen, *([Text(self._config, self._reader)] if self.minor else [])]
        for metric in (source for source in self._sources if isinstance(source, Metric)):
            metric.fit(references)
            if unsuited := sum(not metric.suits(reference) for reference in references):
                logger.warning(
                    "%s leaves out %d references that are not %s.", metric.name, unsuited, metric.needs
                )

    def grade(self, completions: Sequence[Completion], state: TrainerState) -> list[Item]:
        graded = [
            source.grade(completions)
            if isinstance(source, Metric)
            else _by_function(source, completions, state)
            for source in self._sources
        ]
        return [
            self._item(completion, grades) for completion, *grades in zip(completions, *graded, strict=True)
        ]

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        parts: dict[str, dict[str, float]] = defaultdict(dict)
        for name, total in sums.items():
            part, _, key = name.partition(":")
            parts[part][key] = total
        results: dict[str, float] = {}
        for index, source in enumerate(self._sources):
            if not (source_sums := parts[str(index)]).get("count"):
                continue
            if isinstance(source, Metric):
                results |= source.summarise(source_sums)
            else:
                results[source.label] = source_sums["score"] / source_sums["count"]
        # What rewards and functions have logged is a mean over the completions that have it.
        logged = {
            key: total / count for key, total in parts["logged"].items() if (count := parts["logs"][key])
        }
        return results | {key: value for key, value in logged.items() if key not in results}

    def __str__(self) -> str:
        names = ", ".join(source.name for source in (self._sources[:-1] if self.minor else self._sources))
        return (
            f"{names}, chosen by the references; see --metric" if names and not self._config.metric else names
        )

    def _item(self, completion: Completion, grades: Sequence[Grade | None]) -> Item:
        prompt = completion.prompt
        always = zip(_ALWAYS, (completion.stopped, len(completion.ids)), strict=True)
        logged = completion.metrics | dict(always)
        sums = {f"logged:{key}": value for key, value in logged.items()}
        sums |= {f"logs:{key}": 1 for key in logged}
        details: dict[str, Any] = {"prediction": completion.text, "stopped": completion.stopped}
        details |= {"reasoning": completion.reasoning} if completion.reasoning else {}
        if isinstance(prompt, PromptWithReference):
            details["reference"] = prompt.reference
        for index, (source, grade) in enumerate(zip(self._sources, grades, strict=True)):
            if grade:
                sums |= {f"{index}:{key}": value for key, value in (grade.sums | {"count": 1}).items()}
                if isinstance(source, Metric):
                    details |= {key: grade.sums[key] for key in source.keys if key in grade.sums}
                else:
                    details[source.label] = grade.score
        details = completion.notes | completion.metrics | details

        applying = [grade for grade in grades if grade]
        lead = applying[0] if applying else Grade({}, completion.metrics.get("reward", 0))
        failure = lead.failure and lead.failure + ("" if completion.stopped else " It was cut off.")
        case = Case(
            prompt=_as_text(prompt.messages),
            reference=details.get("reference", ""),
            output=completion.text,
            score=lead.score,
            failure=failure,
            classes={name: pair for grade in applying for name, pair in grade.classes.items()},
        )
        return Item(f"row {prompt.index}", sums, details, case=case)


def _by_function(
    function: RewardFunction, completions: Sequence[Completion], state: TrainerState
) -> list[Grade | None]:
    scores = function(completions, state, budget=0)
    grades: list[Grade | None] = [None] * len(scores)
    for index, score in enumerate(scores):
        if score is not None:
            require_finite(function, score, completions[index])
            failure = f"{function.label} is {score:.4g}." if score < 1 else None
            grades[index] = Grade({"score": score}, score, failure)
    return grades


def _as_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """Writes out a prompt. The system message is left out, since it is usually the same in all."""
    visible = [message for message in messages if message["role"] != "system"] or messages
    if len(visible) == 1:
        return visible[0]["content"]
    return "\n\n".join(
        f"{message['role']}: {message['content'] or message.get('tool_calls', '')}" for message in visible
    )
