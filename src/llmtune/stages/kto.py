"""Trains with KTO, which needs only a thumbs-up or a thumbs-down for each completion."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llmtune.data.batches import tensor_like
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.kto import KTOEncoder, KTOExample
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.splits import first_record
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.output import Output
from llmtune.models.wrapper import ModelWrapper
from llmtune.rl.reference import ReferenceModel
from llmtune.stages.options import KtoConfig
from llmtune.training.loss import Evaluation, Loss, Metrics
from llmtune.training.monitor.alerts import AlertRule
from llmtune.training.rates import PREFERENCE
from llmtune.training.stage import Stage
from llmtune.training.trainer import Trainer

logger = logging.getLogger(__name__)

_UNBALANCED = 0.75  # of the weight, on one side


@dataclass(frozen=True)
class ScoredKTOExample(KTOExample):
    ref_logprobs: list[float]  # of each completion
    kl: float  # the step's estimate


class KTO(Stage):
    """The loss is the mean over completions of w (1 - sigmoid(s beta (r - KL))), where r is the log-ratio.

    r is log p(y | x) - log p_ref(y | x), and s is 1 for a desirable completion and -1 for another. KL has no
    gradient. It is the mean r of the whole step's prompts with other records' completions, and at least 0.
    See Ethayarajh et al. (2024), https://arxiv.org/abs/2402.01306.
    """

    Config = KtoConfig
    metric_names = ("loss", "kl", "chosen_reward", "rejected_reward", "margin")
    rates = PREFERENCE
    alert_rules = (
        AlertRule(
            "chosen_weight",
            lambda _, now: not 1 - _UNBALANCED <= now["chosen_weight"] <= _UNBALANCED,
            "One kind of verdict outweighs the other. Raise --kto_chosen_weight or --kto_rejected_weight for "
            "the rarer kind, until this share is near 0.5.",
        ),
    )

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self.require_policy()
        self._reference = ReferenceModel(self)

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"num_train_epochs": 1}

    @cached_property
    def preprocessor(self) -> ChatPreprocessor:
        return self.open_preprocessor(first_record(self.config.for_data()))

    def encoder(self) -> KTOEncoder:
        return KTOEncoder(self.preprocessor, self.cutoff_len)

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        self._ref_model = self._reference.load(model)
        return model

    def prepare(self, examples: list[KTOExample], trainer: Trainer) -> list[ScoredKTOExample]:
        if trainer.state.global_step == 0 and trainer.batch_size == 1:
            logger.warning("With one record in a step, KTO cannot estimate its KL, and takes 0.")
        mismatched = self._mismatched(examples)
        # Each record stays beside its mismatched form, so that the reference reads their prompt once.
        both = [
            Example(0, example.sequences + other.sequences)
            for example, other in zip(examples, mismatched, strict=True)
        ]
        baselines = [
            _logprobs(output, [example]).tolist()
            for output, example in zip(trainer.infer(self._ref_model, both), both, strict=True)
        ]
        kl = 0.0
        if len(examples) > 1:
            scored = zip(trainer.infer(trainer.model, mismatched), mismatched, baselines, strict=True)
            log_ratios = [
                output.logprobs.sum().item() - sum(baseline[len(example.sequences) :])
                for output, example, baseline in scored
            ]
            kl = max(sum(log_ratios) / sum(map(self.count, examples)), 0.0)
        return [
            ScoredKTOExample(**vars(example), ref_logprobs=baseline[: len(example.sequences)], kl=kl)
            for example, baseline in zip(examples, baselines, strict=True)
        ]

    def count(self, example: KTOExample) -> int:
        return len(example.sequences)

    def loss(self, output: Output, examples: Sequence[ScoredKTOExample]) -> Loss:
        config, logprobs, kl = self.config, _logprobs(output, examples), examples[0].kl
        baselines = tensor_like([value for example in examples for value in example.ref_logprobs], logprobs)
        log_ratios = logprobs - baselines
        chosen = tensor_like([float(flag) for example in examples for flag in example.desirable], logprobs)
        weights = config.kto_chosen_weight * chosen + config.kto_rejected_weight * (1 - chosen)
        losses = weights * torch.sigmoid((1 - 2 * chosen) * config.pref_beta * (log_ratios - kl))
        rewards = config.pref_beta * log_ratios
        sums = {
            "chosen": chosen,
            "chosen_reward": chosen * rewards,
            "rejected_reward": (1 - chosen) * rewards,
            "kl": torch.full_like(chosen, kl),
        }
        return Loss(losses.sum(), {name: values.sum() for name, values in sums.items()})

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        """Each reward is a mean over its own kind, and is left out if there was none."""
        metrics, share = dict(means), means["chosen"]
        for name, part in {"chosen_reward": metrics.pop("chosen"), "rejected_reward": 1 - share}.items():
            total = metrics.pop(name)
            metrics |= {name: total / part} if part else {}
        if 0 < share < 1:
            metrics["margin"] = metrics["chosen_reward"] - metrics["rejected_reward"]
        weight = share * self.config.kto_chosen_weight
        return metrics | {"chosen_weight": weight / (weight + (1 - share) * self.config.kto_rejected_weight)}

    def evaluate(self, batches: Iterable[list[KTOExample]], trainer: Trainer) -> Evaluation:
        """One KL is estimated for the whole set, so that the batch size does not change the loss."""
        batches = list(batches)
        scored = iter(self.prepare(list(itertools.chain(*batches)), trainer))
        return trainer.evaluate_loss([next(scored) for _ in batch] for batch in batches)

    def _mismatched(self, examples: Sequence[KTOExample]) -> list[Example]:
        """Gives each record's prompts the completions of the record before it."""

        def joined(first: TokenSequence, second: TokenSequence) -> TokenSequence:
            end, start = first.loss_mask.index(True), second.loss_mask.index(True)
            ids, loss_mask = (
                first.ids[:end] + second.ids[start:],
                first.loss_mask[:end] + second.loss_mask[start:],
            )
            return TokenSequence(ids, loss_mask).cut(self.cutoff_len)

        return [
            Example(example.index, list(map(joined, example.sequences, itertools.cycle(previous.sequences))))
            for example, previous in zip(examples, [examples[-1], *examples[:-1]], strict=True)
        ]


def _logprobs(output: Output, examples: Sequence[Example]) -> Tensor:
    """Sums each completion's log-probabilities."""
    sizes = [sum(sequence.loss_mask) for example in examples for sequence in example.sequences]
    return torch.stack([part.sum() for part in output.logprobs.split(sizes)])
