"""Defines what a metric is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from llmtune.core.config.stage_options import MetricOptions
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import PromptWithReference, Reference
from llmtune.generation.completion import Completion


@dataclass(frozen=True)
class Grade:
    sums: dict[str, float]  # the completion's part of what `summarise` takes
    score: float  # its reward. A built-in metric's is from 0 to 1.
    failure: str | None = None  # says what is wrong with it
    # For each confusion table, the reference's class and the completion's.
    classes: dict[str, tuple[str, str]] = field(default_factory=dict)


class Metric(ABC):
    name: str
    keys: tuple[str, ...]  # of its results. The first is the main one, and is a mean over completions.
    needs: ClassVar = ""  # completes "the reference is not ..."

    def __init__(self, options: MetricOptions, reader: ResponseReader) -> None:
        self.options, self.reader = options, reader

    def suits(self, reference: Reference) -> bool:
        return True

    def fit(self, references: Sequence[Reference]) -> None:  # noqa: B027
        """Sees all the references of a set before it is graded. A reward is used without that."""

    def grade(self, completions: Sequence[Completion]) -> list[Grade | None]:
        """Returns None for each completion whose record has no reference that suits the metric."""
        return [
            self.grade_one(completion, reference) if (reference := self.reference_of(completion)) else None
            for completion in completions
        ]

    @abstractmethod
    def grade_one(self, completion: Completion, reference: Reference) -> Grade: ...

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Computes the results from the grades' sums, which also have their `count`."""
        return {key: sums[key] / sums["count"] for key in self.keys}

    def reference_of(self, completion: Completion) -> Reference | None:
        prompt = completion.prompt
        return (
            prompt.wanted if isinstance(prompt, PromptWithReference) and self.suits(prompt.wanted) else None
        )
