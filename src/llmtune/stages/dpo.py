"""Trains with DPO or one of its kin, in which a completion's log-probability is its reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmtune.core.config.stage_options import DpoConfig
from llmtune.data.batches import tensor_like, to_device
from llmtune.data.encoders.pairs import LabelledComparison, LabelledPairEncoder
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.wrapper import Scorer, Scores
from llmtune.rl import losses
from llmtune.rl.reference import Reference
from llmtune.stages.pairwise import PairStage, by_pair
from llmtune.training.loss import Loss, Metrics, Objective
from llmtune.training.monitor.alerts import Sign
from llmtune.training.rates import PREFERENCE
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Context, Setup

_SIMPO_GAMMA = 0.5


class DpoStage(PairStage):
    rates = PREFERENCE
    signs = (
        Sign(
            "sft_loss",
            lambda first, now: now["sft_loss"] > 1.5 * first["sft_loss"],
            "The model is unlearning the chosen completions too. Raise --pref_beta or --pref_ftx.",
        ),
    )

    def __init__(self, config: DpoConfig, context: Context) -> None:
        super().__init__(config, context)
        context.require_policy()
        unless = f"--pref_loss {config.pref_loss}" if config.pref_loss in ("orpo", "simpo") else None
        self._reference = reference = Reference.if_needed(config, context, unless)
        if config.dpo_label_smoothing and config.pref_loss in ("ipo", "orpo"):
            raise UsageError(f"--dpo_label_smoothing has no effect with --pref_loss {config.pref_loss}.")
        if config.simpo_gamma is not None and config.pref_loss != "simpo":
            raise UsageError("--simpo_gamma has no effect without --pref_loss simpo.")
        if config.train_on_prompt and not _sft_weight(config):
            raise UsageError("--train_on_prompt has no effect without --pref_ftx or --pref_loss orpo.")
        if context.method.config.shift_attn and reference:
            raise UsageError("--shift_attn cannot go with a reference, which has full attention.")
        self.companions, self.copies_policy = reference.companions if reference else [], bool(reference)
        self.preprocessor = context.open_preprocessor(config, first_record(context.data))
        self.encoder = LabelledPairEncoder(self.preprocessor, context.cutoff_len, config.train_on_prompt)

    def setup(self, policy: Policy) -> Setup:
        if not self._reference:
            return Setup(DirectPreference(self.config, None), policy.scorer)
        reference, words = self._reference.load(policy.scorer)
        return Setup(
            DirectPreference(self.config, reference), policy.scorer, [reference], {"reference": words}
        )


@dataclass(frozen=True)
class PreparedComparison(LabelledComparison):
    ref_logprobs: list[float]  # of each sequence's completion, or zeros if there is no reference
    pairs_per_token: float  # in its batch, because the sft term is a mean over tokens and not over pairs


class DirectPreference(Objective[PreparedComparison]):
    """The loss is the mean over pairs of `--pref_loss`, plus a multiple of the sft loss on the chosen ones.

    The rewards [pairs, 2] are beta (log p(y | x) - log p_ref(y | x)). Every loss but sigmoid divides them by
    the completion's length. See Rafailov et al. (2023), https://arxiv.org/abs/2305.18290, and `rl.losses`.
    """

    def __init__(self, config: DpoConfig, reference: Scorer | None) -> None:
        self._config, self._reference, self._sft_weight = config, reference, _sft_weight(config)

    def prepare(
        self, examples: list[LabelledComparison], runtime: Runtime, step_of_draw: int = 0
    ) -> list[PreparedComparison]:
        baselines = [[0.0] * len(each.sequences) for each in examples]
        if self._reference:
            scored = zip(runtime.score(self._reference, examples), examples, strict=True)
            baselines = [_logprobs(scores, [each]).tolist() for scores, each in scored]
        tokens = _lengths(examples, with_prompt=True)[:, 0]
        pairs_per_token = len(tokens) / tokens.sum().item()
        return [
            PreparedComparison(**vars(each), ref_logprobs=baseline, pairs_per_token=pairs_per_token)
            for each, baseline in zip(examples, baselines, strict=True)
        ]

    def units(self, example: PreparedComparison) -> int:
        return len(example.pairs)

    def loss(self, scores: Scores, examples: Sequence[PreparedComparison]) -> Loss:
        logprobs = _logprobs(scores, examples)
        baselines = tensor_like([value for each in examples for value in each.ref_logprobs], logprobs)
        log_ratios = by_pair(logprobs - baselines, examples)
        if self._config.pref_loss != "sigmoid":
            log_ratios = log_ratios / to_device(_lengths(examples), log_ratios.device)
        rewards = self._config.pref_beta * log_ratios
        chosen, rejected = rewards.unbind(1)
        preference = self._preference_loss(rewards)
        nll = -by_pair(_logprobs(scores, examples, with_prompt=True), examples)[:, 0]
        per_pair = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "preference_loss": preference,
            "sft_loss": nll,
            "chosen_tokens": to_device(_lengths(examples, with_prompt=True)[:, 0].float(), nll.device),
        }
        total = preference + self._sft_weight * examples[0].pairs_per_token * nll
        return Loss(total.sum(), {name: values.sum() for name, values in per_pair.items()}, rewards)

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        """The loss is made again from its parts, so that an evaluation's does not depend on its batches."""
        metrics = dict(means)
        metrics["sft_loss"] /= metrics.pop("chosen_tokens")
        return metrics | {"loss": metrics["preference_loss"] + self._sft_weight * metrics["sft_loss"]}

    def _preference_loss(self, rewards: Tensor) -> Tensor:
        config = self._config
        if config.pref_loss == "ipo":
            return losses.ipo(rewards, config.pref_beta)
        if config.pref_loss == "orpo":
            return losses.odds_ratio(rewards, config.pref_beta)
        gamma = _SIMPO_GAMMA if config.simpo_gamma is None else config.simpo_gamma
        return losses.sigmoid(
            rewards, config.dpo_label_smoothing, gamma if config.pref_loss == "simpo" else 0.0
        )


def _sft_weight(config: DpoConfig) -> float:
    return config.pref_ftx + 1 if config.pref_loss == "orpo" else config.pref_ftx


def _logprobs(scores: Scores, examples: Sequence[LabelledComparison], with_prompt: bool = False) -> Tensor:
    """Sums each sequence's log-probabilities: of its completion alone, or with its prompt's labels too."""
    parts = scores.logprobs.split([sum(each.loss_mask) for example in examples for each in example.sequences])
    skipped = (0 if with_prompt else count for example in examples for count in example.prompt_labels)
    return torch.stack([part[start:].sum() for part, start in zip(parts, skipped, strict=True)])


def _lengths(examples: Sequence[LabelledComparison], with_prompt: bool = False) -> Tensor:
    """Counts the tokens in those sums, as [pairs, 2]."""
    counts = [
        sum(each.loss_mask) - (0 if with_prompt else skipped)
        for example in examples
        for each, skipped in zip(example.sequences, example.prompt_labels, strict=True)
    ]
    return by_pair(torch.tensor(counts), examples)
