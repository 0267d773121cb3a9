"""Defines the objective that pretraining and supervised fine-tuning share."""

from collections.abc import Mapping, Sequence

from llmtune.data.examples import Example
from llmtune.metrics.text import perplexity
from llmtune.models.scorer import Scores
from llmtune.training.objective import Loss, Metrics, Objective

METRIC_NAMES = ("loss", "token_accuracy", "perplexity")


class NextToken(Objective[Example]):
    """The loss is the mean of -log p(x_t | x_<t) over the step's tokens that the loss mask marks."""

    def units(self, example: Example) -> int:
        return example.targets

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        return Loss(-scores.logprobs.sum(), {"token_accuracy": scores.is_top.sum()})

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        return {**means, "perplexity": perplexity(means["loss"])}
