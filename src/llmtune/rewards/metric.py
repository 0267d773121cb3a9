"""Uses a built-in metric as the reward."""

from collections.abc import Sequence

from transformers import TrainerState

from llmtune.generation.completion import Completion
from llmtune.rewards.metrics.base import Metric


class MetricReward:
    keywords = ()  # it reads the record's completion, and no other column

    def __init__(self, metric: Metric) -> None:
        self.metric, self.name = metric, metric.name

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, budget: int
    ) -> list[float | None]:
        """Also logs the metric's main result, because the reward may give partial credit."""
        grades, main_key = self.metric.grade(completions), self.metric.keys[0]
        for completion, grade in zip(completions, grades, strict=True):
            if grade:
                completion.metrics[main_key] = grade.sums[main_key]
        return [grade.score if grade else None for grade in grades]
