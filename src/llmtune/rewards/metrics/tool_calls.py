"""Grades the tools that a completion calls."""

import logging
from collections.abc import Sequence

from llmtune.core.config.stage_options import MetricOptions
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import Reference, calls_in
from llmtune.generation.completion import Completion
from llmtune.result import ToolCall
from llmtune.rewards.metrics.answers import are_equal
from llmtune.rewards.metrics.base import Grade, Metric

logger = logging.getLogger(__name__)


class ToolCalls(Metric):
    """The order of calls does not count. If the reference calls nothing, so must the completion."""

    name, keys = "tool_call", ("tool_call_accuracy", "tool_name_accuracy")
    needs = "from a record with tools"

    def __init__(self, options: MetricOptions, reader: ResponseReader) -> None:
        super().__init__(options, reader)
        reader.require("The metric tool_call")

    def suits(self, reference: Reference) -> bool:
        return bool(reference.calls or reference.has_tools)

    def fit(self, references: Sequence[Reference]) -> None:
        if not any(reference.calls for reference in references):
            logger.warning("No reference calls a tool, so a model that never calls one gets full marks.")

    def grade_one(self, completion: Completion, reference: Reference) -> Grade:
        prompt = completion.prompt
        if completion.messages:  # an episode, all of whose calls count
            calls = [ToolCall(**call) for message in completion.messages for call in calls_in(message) or ()]
        else:
            calls = self.reader.read(prompt.ids, completion.ids, prompt.tools).tool_calls
        predicted, expected = _names(calls), _names(reference.calls)
        unmatched = list(calls)
        for call in reference.calls:
            if match := next((other for other in unmatched if are_equal(vars(other), vars(call))), None):
                unmatched = [other for other in unmatched if other is not match]
        has_names = predicted == expected
        is_right = has_names and not unmatched
        failure = (
            "The arguments differ." if has_names else f"It calls {predicted}, and the reference {expected}."
        )
        sums = dict(zip(self.keys, map(float, (is_right, has_names)), strict=True))
        return Grade(
            sums, (is_right + has_names) / 2, None if is_right else failure, {"tool": (expected, predicted)}
        )


def _names(calls: Sequence[ToolCall]) -> str:
    return ", ".join(sorted(call.name for call in calls)) or "(none)"
