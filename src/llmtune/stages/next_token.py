"""The objective that pretraining and supervised fine-tuning share."""

import math
from collections.abc import Mapping, Sequence

from llmtune.data.examples import Example
from llmtune.models.scorer import Scores
from llmtune.training.stage import Loss, Stage


class NextTokenStage(Stage):
    metric_names = ("loss", "token_accuracy", "perplexity")

    def divide(self, example: Example) -> list[Example]:
        return [Example(example.row, [sequence]) for sequence in example.sequences]

    def units(self, example: Example) -> int:
        return example.targets

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        return Loss(-scores.logprobs.sum(), {"token_accuracy": scores.is_top.sum()})

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {**means, "perplexity": perplexity(means["loss"])}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # exp overflows beyond that
