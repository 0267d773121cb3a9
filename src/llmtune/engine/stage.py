"""The contract between a stage and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from llmtune.config.options import Config
from llmtune.data.sequences import Encoder, Example
from llmtune.models.loader import TemplateTokens
from llmtune.models.scorer import Scores
from llmtune.models.source import ModelSource


class Loss(NamedTuple):
    """Sums over a row, never means: only the trainer knows the count over the whole step."""

    total: Tensor
    tallies: dict[str, Tensor]  # metric -> its sum over the row's units


class Stage(ABC):
    """What differs between stages: how rows become examples, and what their loss is.

    A stage is built before any weights are loaded, so its constructor is the place to refuse bad settings.
    """

    metric_names: ClassVar[tuple[str, ...]]  # the keys of `metrics`, for --metric_for_best_model
    next_flags: ClassVar[str]  # of the command that usually follows

    encoder: Encoder
    template_tokens: TemplateTokens | None = None

    def __init__(self, config: Config, source: ModelSource) -> None:
        self.cutoff_len = source.cutoff_len(config.cutoff_len)
        self.facts: dict[str, str] = {}  # choices to show in the summary and the model card

    @classmethod
    def learning_rate(cls, config: Config) -> float:
        return 2e-4 if config.finetuning_type == "lora" else 2e-5

    def divide(self, example: Example) -> list[Example]:
        """The parts that may go into different rows. A loss that compares sequences keeps them together."""
        return [example]

    @abstractmethod
    def units(self, example: Example) -> int:
        """What the loss is a mean over: this example's tokens, say, or its one pair."""

    @abstractmethod
    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss: ...

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """What to report, given the means of the loss and of each tally."""
        return dict(means)
