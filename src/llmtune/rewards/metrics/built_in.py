"""Names the built-in metrics, and chooses the one that suits a set's references."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from llmtune.core.config.stage_options import MetricOptions
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import Reference
from llmtune.errors import UsageError
from llmtune.rewards.metrics import maths
from llmtune.rewards.metrics.answers import ends_as_gsm8k, without_reasoning
from llmtune.rewards.metrics.base import Metric
from llmtune.rewards.metrics.json_objects import Json
from llmtune.rewards.metrics.judge import Judge
from llmtune.rewards.metrics.labels import Label
from llmtune.rewards.metrics.text import UNSPACED, Text
from llmtune.rewards.metrics.tool_calls import ToolCalls

logger = logging.getLogger(__name__)

METRICS: dict[str, type[Metric]] = {
    kind.name: kind for kind in (Json, Label, ToolCalls, maths.Math, Judge, Text)
}
_WORDS_IN_A_LABEL, _UNSPACED_IN_A_LABEL, _LONGEST_LABEL = 4, 10, 80


def is_built_in(spec: object) -> TypeGuard[str]:
    return isinstance(spec, str) and spec in METRICS


def default_metrics(
    references: Sequence[Reference], options: MetricOptions, reader: ResponseReader
) -> list[Metric]:
    """Tool calls and the other references each get a metric. That of the larger part comes first."""
    others = [reference for reference in references if not reference.calls]
    if len(others) == len(references):
        return [_for_text(references, options, reader)]
    if not reader.template:
        logger.warning("This template's tool calls cannot be read, so they are compared as text.")
        return [Text(options, reader)]
    both = [ToolCalls(options, reader), *([_for_text(others, options, reader)] if others else [])]
    return both if sum(map(both[0].suits, references)) > len(references) / 2 else both[::-1]


def _for_text(references: Sequence[Reference], options: MetricOptions, reader: ResponseReader) -> Metric:
    def most_are(test: Callable[[Reference], bool]) -> bool:
        return sum(map(test, references)) > len(references) / 2

    if options.answer_pattern:
        return Label(options, reader)
    if most_are((metric := Json(options, reader)).suits):
        return metric
    if most_are(lambda reference: ends_as_gsm8k(reference.text) or "\\boxed" in reference.text):
        if maths.is_installed():
            return maths.Math(options, reader)
        logger.warning("The references look like mathematics. To compare them by value: %s", maths.INSTALL)
    elif most_are(_is_label):
        return Label(options, reader)
    return Text(options, reader)


def _is_label(reference: Reference) -> bool:
    text = without_reasoning(reference.text)
    is_short = len(text.split()) <= _WORDS_IN_A_LABEL and len(UNSPACED.findall(text)) <= _UNSPACED_IN_A_LABEL
    return is_short and len(text) <= _LONGEST_LABEL and "\n" not in text


@dataclass(frozen=True)
class ReferenceCheck:
    """Lets an encoder refuse a record that none of the metrics could grade."""

    metrics: Sequence[Metric]

    @property
    def settings(self) -> list[str | None]:
        return [part for metric in self.metrics for part in (metric.name, metric.options.answer_pattern)]

    def __call__(self, reference: Reference) -> None:
        if self.metrics and not any(metric.suits(reference) for metric in self.metrics):
            first = self.metrics[0]
            raise UsageError(f"the reference is not {first.needs}, which the metric {first.name} needs.")
