"""Trains with KTO, which needs only a thumbs-up or a thumbs-down for each completion."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmtune.core.config.stage_options import KtoConfig
from llmtune.data.batches import tensor_like
from llmtune.data.encoders.kto import KTOEncoder, KTOExample
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.wrapper import Scorer, Scores
from llmtune.rl.reference import Reference
from llmtune.training.loss import Evaluation, Loss, Metrics, Objective
from llmtune.training.monitor.alerts import Sign
from llmtune.training.rates import PREFERENCE
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Context, Setup, Stage

logger = logging.getLogger(__name__)

_UNBALANCED = 0.75  # of the weight, on one side


class KtoStage(Stage):
    metric_names = ("loss", "kl", "chosen_reward", "rejected_reward", "margin")
    rates = PREFERENCE
    copies_policy = True
    signs = (
        Sign(
            "chosen_weight",
            lambda _, now: not 1 - _UNBALANCED <= now["chosen_weight"] <= _UNBALANCED,
            "One kind of verdict outweighs the other. Raise --kto_chosen_weight or --kto_rejected_weight for "
            "the rarer kind, until this share is near 0.5.",
        ),
    )

    def __init__(self, config: KtoConfig, context: Context) -> None:
        super().__init__(config, context)
        context.require_policy()
        if context.method.config.shift_attn:
            raise UsageError("--shift_attn cannot go with a reference, which has full attention.")
        self._reference = Reference(config, context)
        self.companions = self._reference.companions
        self.preprocessor = context.open_preprocessor(config, first_record(context.data))
        self.encoder = KTOEncoder(self.preprocessor, context.cutoff_len)

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"num_train_epochs": 1}

    def setup(self, policy: Policy) -> Setup:
        reference, words = self._reference.load(policy.scorer)
        objective = Prospect(self.config, reference, self.context.cutoff_len)
        return Setup(objective, policy.scorer, [reference], {"reference": words})


@dataclass(frozen=True)
class Prepared(KTOExample):
    ref_logprobs: list[float]  # of each completion
    kl: float  # the step's estimate


class Prospect(Objective[Prepared]):
    """The loss is the mean over completions of w (1 - sigmoid(s beta (r - KL))), where r is the log-ratio.

    r is log p(y | x) - log p_ref(y | x), and s is 1 for a desirable completion and -1 for another. KL has no
    gradient. It is the mean r of the whole step's prompts with other records' completions, and at least 0.
    See Ethayarajh et al. (2024), https://arxiv.org/abs/2402.01306.
    """

    def __init__(self, config: KtoConfig, reference: Scorer, cutoff_len: int) -> None:
        self._config, self._reference, self._cutoff_len = config, reference, cutoff_len

    def prepare(self, examples: list[KTOExample], runtime: Runtime, step_of_draw: int = 0) -> list[Prepared]:
        if runtime.state.global_step == 0 and runtime.args.train_batch_size * runtime.args.world_size == 1:
            logger.warning("With one record in a step, KTO cannot estimate its KL, and takes 0.")
        mismatched = self._mismatched(examples)
        # Each record stays beside its mismatched form, so that the reference reads their prompt once.
        both = [
            Example(0, each.sequences + other.sequences)
            for each, other in zip(examples, mismatched, strict=True)
        ]
        frozen = [
            _logprobs(scores, [each]).tolist()
            for scores, each in zip(runtime.score(self._reference, both), both, strict=True)
        ]
        kl = 0.0
        if len(examples) > 1:
            own = zip(runtime.score(runtime.scorer, mismatched), mismatched, frozen, strict=True)
            gaps = [
                scores.logprobs.sum().item() - sum(baseline[len(each.sequences) :])
                for scores, each, baseline in own
            ]
            kl = max(sum(gaps) / sum(len(each.sequences) for each in examples), 0.0)
        return [
            Prepared(**vars(each), ref_logprobs=baseline[: len(each.sequences)], kl=kl)
            for each, baseline in zip(examples, frozen, strict=True)
        ]

    def units(self, example: Prepared) -> int:
        return len(example.sequences)

    def loss(self, scores: Scores, examples: Sequence[Prepared]) -> Loss:
        config, logprobs, kl = self._config, _logprobs(scores, examples), examples[0].kl
        log_ratios = logprobs - tensor_like(
            [value for each in examples for value in each.ref_logprobs], logprobs
        )
        chosen = tensor_like([float(flag) for each in examples for flag in each.desirable], logprobs)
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
        weight = share * self._config.kto_chosen_weight
        return metrics | {"chosen_weight": weight / (weight + (1 - share) * self._config.kto_rejected_weight)}

    def evaluate(self, batches: Iterable[list[KTOExample]], runtime: Runtime) -> Evaluation:
        """One KL is estimated for the whole set, so that the batch size does not change the loss."""
        return super().evaluate([[each for batch in batches for each in batch]], runtime)

    def _mismatched(self, examples: Sequence[KTOExample]) -> list[Example]:
        """Gives each record's prompts the completions of the record before it."""

        def joined(own: TokenSequence, other: TokenSequence) -> TokenSequence:
            end, start = own.loss_mask.index(True), other.loss_mask.index(True)
            whole = TokenSequence(
                own.ids[:end] + other.ids[start:], own.loss_mask[:end] + other.loss_mask[start:]
            )
            return whole.cut(self._cutoff_len)

        return [
            Example(
                each.index, list(map(joined, each.sequences, itertools.cycle(examples[place - 1].sequences)))
            )
            for place, each in enumerate(examples)
        ]


def _logprobs(scores: Scores, examples: Sequence[Example]) -> Tensor:
    """Sums each completion's log-probabilities."""
    sizes = [sum(each.loss_mask) for example in examples for each in example.sequences]
    return torch.stack([part.sum() for part in scores.logprobs.split(sizes)])
