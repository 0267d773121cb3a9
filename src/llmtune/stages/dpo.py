"""DPO and its kin: an answer's log-probability is its reward, which should be higher for the better one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from llmtune.config.options import Config
from llmtune.data.batches import tensor_like, to_device
from llmtune.data.encoders.pairs import LabelledPairEncoder
from llmtune.data.examples import Example
from llmtune.data.splits import first_row
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scorer, Scores
from llmtune.rl import preference_losses
from llmtune.rl.reference import Reference
from llmtune.stages.pairwise import PairStage, by_pair
from llmtune.training.stage import Loss

_SIMPO_GAMMA = 0.5


class DirectPreferenceOptimisation(PairStage):
    rates: ClassVar = {"lora": 5e-5, "full": 1e-6, "freeze": 1e-5, "prefix": 1e-3, "projected": 1e-5}

    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        self.require_policy()
        kind, self.sft_weight = config.pref_loss, config.pref_ftx + (config.pref_loss == "orpo")
        unless = f"--pref_loss {kind}" if kind in ("orpo", "simpo") else None
        self.reference = Reference.if_needed(config, source, unless)
        self._refuse_what_has_no_effect()
        self.sources |= self.reference.sources if self.reference else {}
        self.copies_policy = bool(self.reference)
        shaper = self.use_template(first_row(config))
        self.encoder = LabelledPairEncoder(shaper, self.cutoff_len, config.train_on_prompt)

    def equip(self, scorer: Scorer) -> list[nn.Module]:
        if not self.reference:
            return []
        self.facts["reference"] = self.reference.load(scorer)
        return [self.reference.model]

    def prepare(self, examples: list[Example]) -> list[Example]:
        runtime, baselines = self.runtime, [[0.0] * len(each.sequences) for each in examples]
        if reference := self.reference:
            scored = runtime.spread(lambda own: reference.model.infer(own, runtime.budget), examples)
            baselines = [
                _sums(scores, [each]).tolist() for scores, each in zip(scored, examples, strict=True)
            ]
        # The sft term is a mean over tokens, and the trainer divides by pairs.
        tokens = _lengths(examples, with_prompt=True)[:, 0]
        batch = {"pairs_per_token": len(tokens) / tokens.sum().item()}
        return [
            replace(each, extras=each.extras | batch | {"reference": baseline})
            for each, baseline in zip(examples, baselines, strict=True)
        ]

    def rewards(self, scores: Scores, examples: Sequence[Example]) -> Tensor:
        sums = _sums(scores, examples)
        baselines = tensor_like([value for each in examples for value in each.extras["reference"]], sums)
        gains, is_mean = by_pair(sums - baselines, examples), self.config.pref_loss != "sigmoid"
        return self.config.pref_beta * (
            gains / to_device(_lengths(examples), gains.device) if is_mean else gains
        )

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        config, rewards = self.config, self.rewards(scores, examples)
        if config.pref_loss == "ipo":
            losses = preference_losses.ipo(rewards, config.pref_beta)
        elif config.pref_loss == "orpo":
            losses = preference_losses.odds_ratio(rewards, config.pref_beta)
        else:
            gamma = _SIMPO_GAMMA if config.simpo_gamma is None else config.simpo_gamma
            losses = preference_losses.sigmoid(
                rewards, config.dpo_label_smoothing, gamma * (config.pref_loss == "simpo")
            )
        chosen, rejected = rewards.unbind(1)
        surprise = -by_pair(_sums(scores, examples, with_prompt=True), examples)[:, 0]
        tallies = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "preference_loss": losses,
            "sft_loss": surprise,
            "chosen_tokens": to_device(_lengths(examples, with_prompt=True)[:, 0].float(), surprise.device),
        }
        total = losses + self.sft_weight * examples[0].extras["pairs_per_token"] * surprise
        return Loss(total.sum(), {name: values.sum() for name, values in tallies.items()})

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """The loss is made again from its parts, so that an evaluation's does not depend on its batches."""
        figures = dict(means)
        figures["sft_loss"] /= figures.pop("chosen_tokens")
        return figures | {"loss": figures["preference_loss"] + self.sft_weight * figures["sft_loss"]}

    def next_command(self, run: str) -> list[str]:
        return ["--stage", "dpo", "--model_name_or_path", run, "--dataset", "MORE_PAIRS"]

    def _refuse_what_has_no_effect(self) -> None:
        config = self.config
        if config.dpo_label_smoothing and config.pref_loss in ("ipo", "orpo"):
            raise UsageError(f"--dpo_label_smoothing has no effect with --pref_loss {config.pref_loss}.")
        if config.simpo_gamma is not None and config.pref_loss != "simpo":
            raise UsageError("--simpo_gamma has no effect without --pref_loss simpo.")
        if config.train_on_prompt and not self.sft_weight:
            raise UsageError("--train_on_prompt has no effect without --pref_ftx or --pref_loss orpo.")
        if config.shift_attn and self.reference:
            raise UsageError("--shift_attn cannot go with a reference, which has full attention.")


def _sums(scores: Scores, examples: Sequence[Example], with_prompt: bool = False) -> Tensor:
    """Each sequence's log-probability, of its answer alone or with any labels that its prompt has."""
    parts = scores.logprobs.split([sum(each.loss_mask) for example in examples for each in example.sequences])
    skipped = (
        0 if with_prompt else count for example in examples for count in example.extras["prompt_labels"]
    )
    return torch.stack([part[start:].sum() for part, start in zip(parts, skipped, strict=True)])


def _lengths(examples: Sequence[Example], with_prompt: bool = False) -> Tensor:
    """[pairs, 2]: the tokens in those sums."""
    counts = [
        sum(each.loss_mask) - (0 if with_prompt else skipped)
        for example in examples
        for each, skipped in zip(example.sequences, example.extras["prompt_labels"], strict=True)
    ]
    return by_pair(torch.tensor(counts), examples)
