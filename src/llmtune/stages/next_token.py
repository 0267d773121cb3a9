"""Holds the loss that pretraining and supervised fine-tuning share."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from llmtune.data.examples import Example
from llmtune.distributed.sharding import runnable
from llmtune.models.output import Output
from llmtune.models.probe import PROBE_TEXT, refuse_custom_loss
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.metrics.text import perplexity
from llmtune.training.loss import Loss, Metrics
from llmtune.training.stage import Stage


class NextTokenStage(Stage):
    """The loss is the mean of -log p(x_t | x_<t) over the targets.

    Label smoothing moves a share of each target's weight to the whole vocabulary (Szegedy et al., 2015,
    https://arxiv.org/abs/1512.00567). Dynamic fine-tuning weights each term by its p, as a constant (Wu et
    al., 2025, https://arxiv.org/abs/2508.05629).
    """

    metric_names: ClassVar[tuple[str, ...]] = ("loss", "token_accuracy", "perplexity")
    balances_router = True

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        if self.source.in_memory is not None or self.config.trust_remote_code:
            with runnable(model.lm), model.autocast():
                refuse_custom_loss(model.lm, self.source.tokenizer.encode(PROBE_TEXT))
        return model

    def loss(self, output: Output, examples: Sequence[Example]) -> Loss:
        losses = nll = -output.logprobs  # [targets]
        if smoothing := self.config.label_smoothing_factor:
            losses = (1 - smoothing) * nll + smoothing * output.map_logits(_uniform_nll)
        if self.config.use_dft_loss:
            losses = losses * output.logprobs.detach().exp()
        plain_loss = {} if losses is nll else {"sft_loss": nll.sum()}
        return Loss(losses.sum(), {"token_accuracy": output.is_top.sum(), **plain_loss})

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        return {**means, "perplexity": perplexity(means.get("sft_loss", means["loss"]))}


def _uniform_nll(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.logsumexp(1) - logits.mean(1)
