"""Defines the objective that pretraining and supervised fine-tuning share."""

from collections.abc import Mapping, Sequence

from llmtune.data.examples import Example
from llmtune.models.wrapper import Scores
from llmtune.rewards.metrics.text import perplexity
from llmtune.training.loss import Loss, Metrics, Objective

METRIC_NAMES = ("loss", "token_accuracy", "perplexity")


class NextToken(Objective[Example]):
    """The loss is the mean of -log p(x_t | x_<t) over the step's tokens that the loss mask marks.

    With `is_dft`, each term is weighted by that p, as a constant. See https://arxiv.org/abs/2508.05629.
    """

    def __init__(self, is_dft: bool = False) -> None:
        self._is_dft = is_dft

    def units(self, example: Example) -> int:
        return example.targets

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        nll, sums = -scores.logprobs, {"token_accuracy": scores.is_top.sum()}
        if self._is_dft:
            return Loss((nll * scores.logprobs.detach().exp()).sum(), sums | {"sft_loss": nll.sum()})
        return Loss(nll.sum(), sums)

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        return {**means, "perplexity": perplexity(means["sft_loss" if self._is_dft else "loss"])}
