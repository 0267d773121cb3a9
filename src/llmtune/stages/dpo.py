"""Trains with DPO or one of its kin, in which a completion's log-probability is its reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmtune.data.batches import tensor_like, to_device
from llmtune.data.encoders.pairs import LabelledComparison, LabelledPairEncoder
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.output import Output
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.user_code import calling
from llmtune.rl import losses
from llmtune.rl.reference import ReferenceModel
from llmtune.stages.options import PREFERENCE_LOSSES, DpoConfig
from llmtune.stages.pairwise import PairStage, by_pair
from llmtune.training.loss import Loss, Metrics
from llmtune.training.monitor.alerts import AlertRule
from llmtune.training.rates import PREFERENCE
from llmtune.training.trainer import Trainer

_SIMPO_GAMMA = 0.5


@dataclass(frozen=True)
class DPOExample(LabelledComparison):
    ref_logprobs: list[float]  # of each sequence's completion, or zeros if there is no reference
    pairs_per_token: float  # in its batch, because the sft term is a mean over tokens and not over pairs


class DPO(PairStage):
    """The loss is the mean over pairs of `--pref_loss`, plus a multiple of the sft loss on the chosen ones.

    The rewards [pairs, 2] are beta (log p(y | x) - log p_ref(y | x)). ipo, orpo and simpo divide them by the
    completion's length. See Rafailov et al. (2023), https://arxiv.org/abs/2305.18290, and `rl.losses`.
    """

    Config = DpoConfig
    rates = PREFERENCE
    alert_rules = (
        AlertRule(
            "sft_loss",
            lambda first, now: now["sft_loss"] > 1.5 * first["sft_loss"],
            "The model is unlearning the chosen completions too. Raise --pref_beta or --pref_ftx.",
        ),
    )

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self.require_policy()
        unless = f"--pref_loss {config.pref_loss}" if config.pref_loss in ("orpo", "simpo") else None
        self._reference = ReferenceModel.if_needed(self, unless)
        self._sft_weight = config.pref_ftx + 1 if config.pref_loss == "orpo" else config.pref_ftx
        is_built_in = config.pref_loss in PREFERENCE_LOSSES
        self._function = None if is_built_in else calling.load(config.pref_loss, {}, "--pref_loss")
        if config.dpo_label_smoothing and config.pref_loss not in ("sigmoid", "simpo"):
            raise UsageError(f"--dpo_label_smoothing has no effect with --pref_loss {config.pref_loss}.")
        if config.simpo_gamma is not None and config.pref_loss != "simpo":
            raise UsageError("--simpo_gamma has no effect without --pref_loss simpo.")
        if config.train_on_prompt and not self._sft_weight:
            raise UsageError("--train_on_prompt has no effect without --pref_ftx or --pref_loss orpo.")
        if self._function:
            self._call_function(torch.zeros(2, 2, requires_grad=True))  # before any weights are loaded

    def encoder(self) -> LabelledPairEncoder:
        return LabelledPairEncoder(self.preprocessor, self.cutoff_len, self.config.train_on_prompt)

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        self._ref_model = self._reference.load(model) if self._reference else None
        return model

    def prepare(self, examples: list[LabelledComparison], trainer: Trainer) -> list[DPOExample]:
        baselines = [[0.0] * len(example.sequences) for example in examples]
        if self._ref_model:
            outputs = zip(trainer.infer(self._ref_model, examples), examples, strict=True)
            baselines = [_logprobs(output, [example]).tolist() for output, example in outputs]
        tokens = _lengths(examples, with_prompt=True)[:, 0]
        pairs_per_token = len(tokens) / tokens.sum().item()
        return [
            DPOExample(**vars(example), ref_logprobs=baseline, pairs_per_token=pairs_per_token)
            for example, baseline in zip(examples, baselines, strict=True)
        ]

    def loss(self, output: Output, examples: Sequence[DPOExample]) -> Loss:
        logprobs = _logprobs(output, examples)
        baselines = tensor_like([value for example in examples for value in example.ref_logprobs], logprobs)
        log_ratios = by_pair(logprobs - baselines, examples)
        if self.config.pref_loss in ("ipo", "orpo", "simpo"):
            log_ratios = log_ratios / to_device(_lengths(examples), log_ratios.device)
        rewards = self.config.pref_beta * log_ratios
        chosen, rejected = rewards.unbind(1)
        preference = self._call_function(log_ratios) if self._function else self._preference_loss(rewards)
        nll = -by_pair(_logprobs(output, examples, with_prompt=True), examples)[:, 0]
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

    def next_stage(self, run: str) -> list[str]:
        return [*super().next_stage(run)[:-1], "MORE_PAIRS"]

    def _call_function(self, log_ratios: Tensor) -> Tensor:
        assert self._function is not None
        beta = (
            {"beta": self.config.pref_beta}
            if "beta" in (calling.keywords_of(self._function) or ["beta"])
            else {}
        )
        try:
            per_pair = self._function(*log_ratios.unbind(1), **beta)
        except Exception as error:
            raise UsageError(f"--pref_loss failed: {calling.describe(error)}") from error
        if not isinstance(per_pair, Tensor) or per_pair.shape != log_ratios.shape[:1]:
            raise UsageError(
                "--pref_loss must return a tensor with one loss for each pair, and not their mean."
            )
        return per_pair

    def _preference_loss(self, rewards: Tensor) -> Tensor:
        config = self.config
        if config.pref_loss == "ipo":
            return losses.ipo(rewards, config.pref_beta)
        if config.pref_loss == "orpo":
            return losses.odds_ratio(rewards, config.pref_beta)
        gamma = _SIMPO_GAMMA if config.simpo_gamma is None else config.simpo_gamma
        return losses.sigmoid(
            rewards, config.dpo_label_smoothing, gamma if config.pref_loss == "simpo" else 0.0
        )


def _logprobs(output: Output, examples: Sequence[LabelledComparison], with_prompt: bool = False) -> Tensor:
    """Sums each sequence's log-probabilities: of its completion alone, or with its prompt's labels too."""
    parts = output.logprobs.split(
        [sum(sequence.loss_mask) for example in examples for sequence in example.sequences]
    )
    skipped = (0 if with_prompt else count for example in examples for count in example.prompt_labels)
    return torch.stack([part[start:].sum() for part, start in zip(parts, skipped, strict=True)])


def _lengths(examples: Sequence[LabelledComparison], with_prompt: bool = False) -> Tensor:
    """Counts the tokens in those sums, as [pairs, 2]."""
    counts = [
        sum(sequence.loss_mask) - (0 if with_prompt else skipped)
        for example in examples
        for sequence, skipped in zip(example.sequences, example.prompt_labels, strict=True)
    ]
    return by_pair(torch.tensor(counts), examples)
