"""Trains with PPO, which takes clipped steps towards the completions that beat the critic's estimate."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from llmtune.core.config.stage_options import PpoConfig
from llmtune.data.encoders.prompts import Prompt
from llmtune.models.auxiliary import Policy
from llmtune.models.value_head import MeanStd
from llmtune.models.wrapper import Scorer, Scores
from llmtune.rewards.weighted import Rewards
from llmtune.rl import advantages, losses
from llmtune.rl.alerts import OF_PPO
from llmtune.rl.critic import with_critic
from llmtune.rl.rollouts import Rollouts, summarise
from llmtune.rl.trajectories import Group, Trajectory, joined
from llmtune.stages.online import OnlineObjective, OnlineStage
from llmtune.training.loss import Loss, Metrics
from llmtune.training.rates import VALUE_HEAD, size_of
from llmtune.training.runtime import Runtime
from llmtune.training.schedule import RolloutSchedule
from llmtune.training.stage import Context, Setup

_NORMALISED_SCORE_CLIP = 5.0


class PpoStage(OnlineStage):
    signs = OF_PPO

    def __init__(self, config: PpoConfig, context: Context) -> None:
        super().__init__(config, context)
        self.schedule = RolloutSchedule(
            config.ppo_buffer_size, config.ppo_epochs, new_tokens=self.config.max_new_tokens
        )
        self.trained_models = 2 if config.critic == "separate" else 1
        if config.critic == "shared" and not config.critic_learning_rate:
            self.config = self.config.replace(
                critic_learning_rate=VALUE_HEAD.at(size_of(context.source.config))
            )

    def setup_objective(self, policy: Policy, reference: Scorer | None, rewards: Rewards) -> Setup:
        config = self.config
        if config.missing_eos_penalty is None:  # text that is only continued has no natural end
            config = config.replace(missing_eos_penalty=0.0 if self.renderer.is_plain else 1.0)
        scorer, words = with_critic(policy, config, self.context, self.rewards)
        rollouts = Rollouts(config, scorer, reference, rewards, self.renderer, self.episodes, self.servers)
        critic, rate = scorer.critic or scorer.value_head, config.critic_learning_rate
        objective = ProximalPolicy(config, rollouts, self.headline, rewards.score_stats)
        return Setup(
            objective,
            scorer,
            facts={"critic": words},
            learning_rates={critic: rate} if critic and rate else {},
        )


class ProximalPolicy(OnlineObjective):
    """The loss is the mean over completion tokens of the clipped policy loss plus c times the value loss.

    Each token's reward is -beta log(p / p_ref), and the last one's has the completion's score too. Advantages
    are GAE's, whitened over the rollout. See Ziegler et al. (2019), https://arxiv.org/abs/1909.08593.
    """

    def __init__(
        self, config: PpoConfig, rollouts: Rollouts, headline: Sequence[str], score_stats: MeanStd | None
    ) -> None:
        super().__init__(rollouts, headline)
        self._config, self._kl_coef = config, config.ppo_kl_coef
        self._score_stats, self._seen_scores = score_stats, advantages.RunningMeanStd()
        default_clip = _NORMALISED_SCORE_CLIP if config.ppo_score_norm else 0
        self._score_clip = (
            default_clip if config.ppo_score_clip is None else config.ppo_score_clip
        ) or math.inf

    def roll_out(
        self, prompts: Sequence[Prompt], noise: random.Random, runtime: Runtime
    ) -> tuple[list[Group], Metrics]:
        samples = self.sample(prompts, noise, runtime)
        config, metrics, limit = self._config, summarise(samples), self._score_clip
        scores = [sample.score for sample in samples]
        if config.ppo_score_norm:
            scores = advantages.normalise(scores, self._score_stats or self._seen_scores.add(scores))

        values, estimates = [sample.policy.values for sample in samples], []
        for sample, score, value in zip(samples, scores, values, strict=True):
            penalty = 0.0 if sample.completion.stopped else config.missing_eos_penalty or 0.0
            earned = min(max(score, -limit), limit) - penalty
            rewards = advantages.token_rewards(sample.log_ratio, earned, self._kl_coef)
            estimates.append(advantages.gae(rewards, value, config.ppo_gamma, config.ppo_lambda))
        returns = [estimate + value for estimate, value in zip(estimates, values, strict=True)]
        trajectories = [
            Trajectory(
                sample.completion.prompt.index,
                [sample.completion.sequence],
                advantages=whitened,
                old_logprobs=sample.policy.logprobs,
                old_values=sample.policy.values,
                returns=own_returns,
                server_logprobs=torch.tensor(sample.completion.server_logprobs),
            )
            for sample, whitened, own_returns in zip(
                samples, advantages.whiten(estimates), returns, strict=True
            )
        ]

        metrics["clipped_scores"] = sum(abs(score) > limit for score in scores) / len(scores)
        metrics["explained_variance"] = advantages.explained_variance(torch.cat(values), torch.cat(returns))
        metrics["kl_coef"] = self._kl_coef
        if config.ppo_target:
            self._kl_coef = advantages.adapt_kl_coef(self._kl_coef, metrics["kl"], config.ppo_target)
        self._stop_if_far(metrics)
        return [Group.of([each]) for each in trajectories], metrics

    def loss(self, scores: Scores, examples: Sequence[Trajectory]) -> Loss:
        config, rollout = self._config, joined(examples, scores.logprobs.device)
        log_ratio = scores.logprobs - rollout.old_logprobs
        policy, clipped = losses.policy_loss(log_ratio, rollout.advantages, config.ppo_clip)
        value = losses.value_loss(scores.values, rollout.old_values, rollout.returns, config.ppo_value_clip)
        per_token = {
            "policy_loss": policy,
            "value_loss": value,
            "clip_fraction": clipped,
            "drift": losses.approx_kl(log_ratio),  # from the policy that sampled
        }
        weights, sums = losses.importance_weights(
            rollout.old_logprobs, rollout.server_logprobs, config.vllm_importance_sampling_cap
        )
        total = weights * policy + config.ppo_value_coef * value
        return Loss(total.sum(), {name: values.sum() for name, values in per_token.items()} | sums)

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        if stops_early := means["drift"] > self._config.ppo_max_drift:
            self.groups = []
        return self.rollout_metrics | {"early_stop_rate": stops_early}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kl_coef": self._kl_coef, "seen_scores": vars(self._seen_scores)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._seen_scores = advantages.RunningMeanStd(**state["seen_scores"])
        self._stop_if_far(self.rollout_metrics)
        if self._config.ppo_target:  # a fixed coefficient is the flag's, which may have been changed
            self._kl_coef = state["kl_coef"]

    def _stop_if_far(self, metrics: Metrics) -> None:
        if (limit := self._config.ppo_max_kl) and metrics["kl"] > limit:
            self.stop_reason = f"the KL of {metrics['kl']:.3g} is over --ppo_max_kl {limit:g}"
