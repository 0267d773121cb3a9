"""Trains with GRPO, which moves the policy towards the completions that beat their group's mean reward."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from llmtune.config.stage_options import GrpoConfig
from llmtune.errors import UsageError
from llmtune.models.companions import Policy
from llmtune.models.scorer import Scorer, Scores
from llmtune.rl import losses
from llmtune.rl.advantages import group_advantages
from llmtune.rl.rewards.weighted import Rewards
from llmtune.rl.rollouts import Rollouts, Sample, summarise
from llmtune.rl.signs import OF_GRPO
from llmtune.rl.trajectories import Group, Trajectory, joined
from llmtune.stages.online import OnlineObjective, OnlineStage
from llmtune.training.objective import Loss, Metrics
from llmtune.training.stage import Context, Setup
from llmtune.training.steps import RolloutSchedule

_CLIP = 0.2


class GrpoStage(OnlineStage):
    rates: ClassVar = {"lora": 2e-4, "full": 2e-6, "freeze": 1e-5, "prefix": 1e-3, "projected": 1e-5}
    signs = OF_GRPO

    def __init__(self, config: GrpoConfig, context: Context) -> None:
        super().__init__(
            config, context, no_reference_with=None if config.grpo_kl_coef else "--grpo_kl_coef 0"
        )
        self.schedule = RolloutSchedule(
            passes=config.grpo_epochs, completions=config.num_generations, new_tokens=config.max_new_tokens
        )
        if config.grpo_epochs == 1 and (config.grpo_clip or config.grpo_clip_high):
            flag = "--grpo_clip" if config.grpo_clip else "--grpo_clip_high"
            raise UsageError(f"{flag} has no effect with --grpo_epochs 1, where every ratio is 1.")

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        return tuple(name for name in super().evaluated(config) if name != "kl" or config.grpo_kl_coef)

    def setup_objective(self, policy: Policy, reference: Scorer | None, rewards: Rewards) -> Setup:
        rollouts = Rollouts(self.config, policy.scorer, reference, rewards, self.renderer)
        return Setup(GroupRelative(self.config, rollouts, self.headline), policy.scorer)


class GroupRelative(OnlineObjective):
    """The loss is the weighted mean over completion tokens of the clipped policy loss plus beta KL.

    Every token of a completion has the advantage (r - mean(r)) / std(r), over its prompt's group. A step
    takes a whole rollout. See Shao et al. (2024), https://arxiv.org/abs/2402.03300.
    """

    def __init__(self, config: GrpoConfig, rollouts: Rollouts, headline: Sequence[str]) -> None:
        # A lone step is taken by the very policy that sampled, so it needs no old probabilities.
        super().__init__(rollouts, headline, config.num_generations, scores_policy=config.grpo_epochs > 1)
        self._config = config

    def learn_from(self, samples: Sequence[Sample]) -> tuple[list[Group], Metrics]:
        config, size, metrics = self._config, self._config.num_generations, summarise(samples)
        scores = torch.tensor([sample.score for sample in samples], dtype=torch.float64).view(-1, size)
        advantages = group_advantages(scores, config.scale_rewards).flatten().tolist()
        trajectories = []
        for sample, advantage in zip(samples, advantages, strict=True):
            # The loop takes the mean over tokens, which these weights turn into the other two.
            length, mean_length = len(sample.completion.ids), metrics["answer_length"]
            divisor = {"dapo": mean_length, "grpo": length, "dr_grpo": config.max_new_tokens}[
                config.grpo_loss
            ]
            trajectories.append(
                Trajectory(
                    sample.completion.prompt.index,
                    [sample.completion.sequence],
                    advantages=torch.full([length], advantage),
                    old_logprobs=sample.policy.logprobs,
                    ref_logprobs=sample.ref_logprobs,
                    weights=torch.full([length], mean_length / divisor),
                )
            )
        groups = [Group.of(trajectories[start : start + size]) for start in range(0, len(samples), size)]
        stds = scores.std(1)
        return groups, metrics | {
            "reward_std": stds.mean().item(),
            "tied_groups": (stds == 0).double().mean().item(),
        }

    def loss(self, scores: Scores, examples: Sequence[Trajectory]) -> Loss:
        config, logprobs = self._config, scores.logprobs
        rollout = joined(examples, logprobs.device)
        log_ratio = logprobs - (rollout.old_logprobs if config.grpo_epochs > 1 else logprobs.detach())
        clip = config.grpo_clip or _CLIP
        total, clipped = losses.policy_loss(log_ratio, rollout.advantages, clip, config.grpo_clip_high)
        sums = {"clip_fraction": clipped.sum()}
        if config.grpo_kl_coef:
            # Without the ratio, this estimate's gradient would be that of the KL the other way round.
            kl = losses.approx_kl(rollout.ref_logprobs - logprobs) * log_ratio.exp()
            total, sums["kl_per_token"] = total + config.grpo_kl_coef * kl, kl.sum()
        return Loss((rollout.weights * total).sum(), sums)

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        if self._config.grpo_kl_coef:
            self.rollout_metrics["kl"] = means["kl_per_token"] * self.rollout_metrics["answer_length"]
        return self.rollout_metrics
