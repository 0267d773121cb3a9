"""Trains with GRPO, which moves the policy towards the completions that beat their group's mean reward."""

import random
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from llmtune.core.config.stage_options import GrpoConfig
from llmtune.data.encoders.prompts import Prompt
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.wrapper import Scorer, Scores
from llmtune.rewards.weighted import Rewards
from llmtune.rl import losses
from llmtune.rl.advantages import group_advantages
from llmtune.rl.alerts import OF_GRPO
from llmtune.rl.rollouts import Rollouts, Sample, summarise
from llmtune.rl.trajectories import Group, Trajectory, joined
from llmtune.stages.online import OnlineObjective, OnlineStage
from llmtune.training.loss import Loss, Metrics
from llmtune.training.runtime import Runtime
from llmtune.training.schedule import RolloutSchedule
from llmtune.training.stage import Context, Setup

_CLIP = 0.2


class GrpoStage(OnlineStage):
    signs = OF_GRPO

    def __init__(self, config: GrpoConfig, context: Context) -> None:
        super().__init__(
            config, context, no_reference_with=None if config.grpo_kl_coef else "--grpo_kl_coef 0"
        )
        self.schedule = RolloutSchedule(
            passes=config.grpo_epochs,
            completions=config.num_generations,
            new_tokens=self.config.max_new_tokens,
        )
        of_ratios = {
            "--grpo_clip": config.grpo_clip,
            "--grpo_clip_high": config.grpo_clip_high,
            "--importance_sampling_level sequence": config.importance_sampling_level == "sequence",
        }
        if config.grpo_epochs == 1 and (flag := next(filter(of_ratios.get, of_ratios), None)):
            raise UsageError(f"{flag} has no effect with --grpo_epochs 1, where every ratio is 1.")

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        return tuple(name for name in super().evaluated(config) if name != "kl" or config.grpo_kl_coef)

    def setup_objective(self, policy: Policy, reference: Scorer | None, rewards: Rewards) -> Setup:
        rollouts = Rollouts(
            self.config, policy.scorer, reference, rewards, self.renderer, self.episodes, self.servers
        )
        return Setup(GroupRelative(self.config, rollouts, self.headline), policy.scorer)


class GroupRelative(OnlineObjective):
    """The loss is the weighted mean over completion tokens of the clipped policy loss plus beta KL.

    Every token of a completion has the advantage (r - mean(r)) / std(r), over its prompt's group. A step
    takes a whole rollout. See Shao et al. (2024), https://arxiv.org/abs/2402.03300, and for ratios of whole
    sequences Zheng et al. (2025), https://arxiv.org/abs/2507.18071.
    """

    def __init__(self, config: GrpoConfig, rollouts: Rollouts, headline: Sequence[str]) -> None:
        # A lone step is taken by the very policy that sampled, so it needs no old probabilities.
        super().__init__(rollouts, headline, config.num_generations, scores_policy=config.grpo_epochs > 1)
        self._config = config

    def roll_out(
        self, prompts: Sequence[Prompt], noise: random.Random, runtime: Runtime
    ) -> tuple[list[Group], Metrics]:
        """The metrics are of the first samples, because resampling and dropping would bias them."""
        config, size = self._config, self._config.num_generations
        first = self.sample(prompts, noise, runtime)
        groups = [first[start : start + size] for start in range(0, len(first), size)]
        stds = _scores(first, size).std(1)
        metrics = summarise(first) | {
            "reward_std": stds.mean().item(),
            "tied_groups": (stds == 0).double().mean().item(),
        }
        for _ in range(config.resample_tied_groups):
            if tied := [place for place, group in enumerate(groups) if _is_tied(group)]:
                again = self.sample([prompts[place] for place in tied], noise, runtime, logs_some=False)
                for number, place in enumerate(tied):
                    groups[place] = again[number * size : (number + 1) * size]
        if config.resample_tied_groups or config.drop_tied_groups:
            metrics["useful_groups"] = 1 - sum(map(_is_tied, groups)) / len(groups)
        if config.drop_tied_groups:  # a step needs something to run, even if that teaches nothing
            groups = [group for group in groups if not _is_tied(group)] or groups[:1]
        return self._advantages([sample for group in groups for sample in group]), metrics

    def _advantages(self, samples: Sequence[Sample]) -> list[Group]:
        config, size = self._config, self._config.num_generations
        advantages = group_advantages(_scores(samples, size), config.scale_rewards).flatten().tolist()
        mean_length = statistics.fmean(sample.completion.length for sample in samples)
        trajectories = []
        for sample, advantage in zip(samples, advantages, strict=True):
            # The loop takes the mean over tokens, which these weights turn into the other two.
            length = sample.completion.length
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
                    server_logprobs=torch.tensor(sample.completion.server_logprobs),
                )
            )
        return [Group.of(trajectories[start : start + size]) for start in range(0, len(samples), size)]

    def loss(self, scores: Scores, examples: Sequence[Trajectory]) -> Loss:
        config, logprobs = self._config, scores.logprobs
        rollout = joined(examples, logprobs.device)
        old_logprobs = rollout.old_logprobs if config.grpo_epochs > 1 else logprobs.detach()
        log_ratio, clip = logprobs - old_logprobs, config.grpo_clip or _CLIP
        clipped_ratio = log_ratio
        if config.importance_sampling_level == "sequence":
            parts = log_ratio.split([each.targets for each in examples])
            clipped_ratio = torch.cat([part.mean().expand(len(part)) for part in parts])
        total, clipped = losses.policy_loss(clipped_ratio, rollout.advantages, clip, config.grpo_clip_high)
        weights, sums = losses.importance_weights(
            old_logprobs, rollout.server_logprobs, config.vllm_importance_sampling_cap
        )
        sums["clip_fraction"] = clipped.sum()
        if config.grpo_kl_coef:
            # Without the ratio, this estimate's gradient would be that of the KL the other way round.
            kl = losses.approx_kl(rollout.ref_logprobs - logprobs) * log_ratio.exp()
            total, sums["kl_per_token"] = total + config.grpo_kl_coef * kl, kl.sum()
        return Loss((rollout.weights * weights * total).sum(), sums)

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        if self._config.grpo_kl_coef:
            self.rollout_metrics["kl"] = means["kl_per_token"] * self.rollout_metrics["answer_length"]
        return self.rollout_metrics


def _scores(samples: Sequence[Sample], size: int) -> torch.Tensor:
    return torch.tensor([sample.score for sample in samples], dtype=torch.float64).view(-1, size)


def _is_tied(group: Sequence[Sample]) -> bool:
    return len({sample.score for sample in group}) == 1
