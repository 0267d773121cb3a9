"""GRPO: sample several answers to each prompt, and move towards those that beat their group's mean."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from llmtune.config.options import Config
from llmtune.data.batches import tensor_like
from llmtune.data.examples import Example
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scores
from llmtune.rl import arithmetic
from llmtune.rl.online import OnlineStage
from llmtune.rl.rollouts import Answer, summarise
from llmtune.training.stage import Loss
from llmtune.training.steps import RolloutSchedule

_CLIP = 0.2


class GroupRelativePolicyOptimisation(OnlineStage):
    """An example is a group, so that its prompt stays on one rank. A step takes a whole rollout."""

    rates: ClassVar = {"lora": 2e-4, "full": 2e-6, "freeze": 1e-5, "prefix": 1e-3, "projected": 1e-5}

    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(
            config, source, no_reference_with=None if config.grpo_kl_coef else "--grpo_kl_coef 0"
        )
        self.pace, self.completions_per_prompt = (
            RolloutSchedule(passes=config.grpo_epochs),
            config.num_generations,
        )
        self.scores_policy = config.grpo_epochs > 1  # a lone step is taken by the very policy that sampled
        if not self.scores_policy and (config.grpo_clip or config.grpo_clip_high):
            flag = "--grpo_clip" if config.grpo_clip else "--grpo_clip_high"
            raise UsageError(f"{flag} has no effect with --grpo_epochs 1, where every ratio is 1.")

    @classmethod
    def evaluated(cls, config: Config) -> tuple[str, ...]:
        return tuple(name for name in cls.metric_names if name != "kl" or config.grpo_kl_coef)

    def learn_from(self, answers: Sequence[Answer]) -> tuple[list[Example], dict[str, float]]:
        config, size, figures = self.config, self.completions_per_prompt, summarise(answers)
        scores = torch.tensor([answer.score for answer in answers], dtype=torch.float64).view(-1, size)
        advantages = arithmetic.group_advantages(scores, config.scale_rewards).flatten().tolist()
        kept = []
        for answer, advantage in zip(answers, advantages, strict=True):
            # The trainer takes the mean over tokens, which these weights turn into the other two.
            length, mean_length = len(answer.completion.ids), figures["answer_length"]
            divisors = {"dapo": mean_length, "grpo": length, "dr_grpo": config.max_new_tokens}
            kept.append(
                {
                    "advantage": [advantage] * length,
                    "weight": [mean_length / divisors[config.grpo_loss]] * length,
                    "sampled": answer.policy.logprobs.tolist(),
                    "reference": answer.reference.tolist(),
                }
            )
        groups = [
            Example(
                answers[start].completion.prompt.row,
                [answer.completion.sequence for answer in answers[start : start + size]],
                {"answers": kept[start : start + size]},
            )
            for start in range(0, len(answers), size)
        ]
        spreads = scores.std(1)
        return groups, figures | {
            "reward_std": spreads.mean().item(),
            "tied_groups": (spreads == 0).double().mean().item(),
        }

    def divide(self, example: Example) -> list[Example]:
        answers = zip(example.sequences, example.extras["answers"], strict=True)
        return [Example(example.row, [sequence], kept) for sequence, kept in answers]

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        config, logprobs = self.config, scores.logprobs
        advantages, weights, sampled, reference = (  # each [answer tokens]
            tensor_like([value for each in examples for value in each.extras[name]], logprobs)
            for name in ("advantage", "weight", "sampled", "reference")
        )
        log_ratio = logprobs - (sampled if self.scores_policy else logprobs.detach())
        losses, clipped = arithmetic.policy_loss(
            log_ratio, advantages, config.grpo_clip or _CLIP, config.grpo_clip_high
        )
        tallies = {"clip_fraction": clipped.sum()}
        if config.grpo_kl_coef:
            # Without the ratio, this estimate's gradient would be that of the KL the other way round.
            kl = arithmetic.drift(reference - logprobs) * log_ratio.exp()
            losses, tallies["kl_per_token"] = losses + config.grpo_kl_coef * kl, kl.sum()
        return Loss((weights * losses).sum(), tallies)

    def after_step(self, means: Mapping[str, float]) -> dict[str, float]:
        if self.config.grpo_kl_coef:
            self.figures["kl"] = means["kl_per_token"] * self.figures["answer_length"]
        return self.figures
