"""Trains with PPO, which takes clipped steps towards the completions that beat the critic's estimate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from llmtune.data.encoders.prompts import Prompt
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.output import Output
from llmtune.models.wrapper import ModelWrapper
from llmtune.rl import advantages, critic, losses
from llmtune.rl.alerts import OF_PPO
from llmtune.rl.rollouts import ScoredCompletion, summarise
from llmtune.rl.trajectories import Group, Trajectory, joined
from llmtune.stages.online import OnlineStage
from llmtune.stages.options import PpoConfig
from llmtune.training.loss import Loss, Metrics
from llmtune.training.rates import VALUE_HEAD, layer_weights
from llmtune.training.schedule import EpochData
from llmtune.training.trainer import Trainer

_NORMALISED_SCORE_CLIP = 5.0


class PPO(OnlineStage):
    """The loss is the mean over completion tokens of the clipped policy loss plus c times the value loss.

    Each token's reward is -beta log(p / p_ref), and the last one's has the completion's score too. Advantages
    are GAE's, whitened over the rollout. See Ziegler et al. (2019), https://arxiv.org/abs/1909.08593.
    """

    Config = PpoConfig
    alert_rules = OF_PPO

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self.schedule = replace(self.schedule, minibatches=config.ppo_buffer_size, epochs=config.ppo_epochs)
        self.trained_models = 2 if config.critic == "separate" else 1
        self._critic_rate = config.critic_learning_rate
        if config.critic == "shared" and not self._critic_rate:
            self._critic_rate = self.chosen["critic_learning_rate"] = VALUE_HEAD.at(
                layer_weights(source.config)
            )
        self._kl_coef, self._seen_scores = config.ppo_kl_coef, advantages.RunningMeanStd()

    @classmethod
    def check_settings(cls, config: Any) -> None:
        for section, flag in (("optimizer", "optim"), ("scheduler", "lr_scheduler_type")):
            if section in config.trainer.get("deepspeed", {}):
                raise UsageError(
                    f"The section {section} in --deepspeed would give the critic the policy's learning rate. "
                    f"Remove it, and use --{flag}."
                )

    def with_critic(self, policy: Policy) -> ModelWrapper:
        if self.config.critic == "shared":
            model, self.summary["critic"] = critic.shared(policy, self.config.stage)
        else:
            normalises = self.config.ppo_score_norm
            model, self.summary["critic"] = critic.separate(
                policy, self.method, self.reward_sources, normalises
            )
        if self._critic_rate and (module := model.critic or model.value_head):
            self.learning_rates[module] = self._critic_rate
        return model

    def batches(self, data: EpochData, trainer: Trainer) -> Iterator[Sequence[Group]]:
        for prompts in data:
            self.roll_out(prompts, trainer)
            for epoch in range(self.config.ppo_epochs):
                for minibatch in self.minibatches(len(prompts), data, epoch, trainer):
                    if not self.buffer.groups:  # `after_step` found the policy too far from the sampling one
                        self.roll_out(prompts, trainer)
                    yield [self.buffer.groups[index] for index in minibatch]

    def make_experience(self, prompts: Sequence[Prompt], trainer: Trainer) -> tuple[list[Group], Metrics]:
        config, samples_by_prompt = self.config, self.sample(prompts, trainer)
        samples = [sample for (sample,) in samples_by_prompt]
        scores, clipped_share = self._shaped_scores(samples)

        values, estimates = [sample.policy.values for sample in samples], []
        for sample, score, value in zip(samples, scores, values, strict=True):
            rewards = advantages.token_rewards(sample.log_ratio, score, self._kl_coef)
            estimates.append(advantages.gae(rewards, value, config.ppo_gamma, config.ppo_lambda))
        returns = [estimate + value for estimate, value in zip(estimates, values, strict=True)]
        trajectories = [
            sample.trajectory(whitened, returns=sample_returns)
            for sample, whitened, sample_returns in zip(
                samples, advantages.whiten(estimates), returns, strict=True
            )
        ]

        metrics = summarise(samples_by_prompt) | {"clipped_scores": clipped_share}
        metrics["explained_variance"] = advantages.explained_variance(torch.cat(values), torch.cat(returns))
        metrics["kl_coef"] = self._kl_coef
        if config.ppo_target:
            self._kl_coef = advantages.adapt_kl_coef(self._kl_coef, metrics["kl"], config.ppo_target)
        self._stop_if_far(metrics)
        return [Group.of([trajectory]) for trajectory in trajectories], metrics

    def loss(self, output: Output, examples: Sequence[Trajectory]) -> Loss:
        config, rollout = self.config, joined(examples, output.logprobs.device)
        log_ratio = output.logprobs - rollout.old_logprobs
        policy, clipped = losses.policy_loss(log_ratio, rollout.advantages, config.ppo_clip)
        value = losses.value_loss(output.values, rollout.old_values, rollout.returns, config.ppo_value_clip)
        per_token = {
            "policy_loss": policy,
            "value_loss": value,
            "clip_fraction": clipped,
            "approx_kl": losses.approx_kl(log_ratio),  # from the policy that sampled
        }
        weights, sums = losses.importance_weights(
            rollout.old_logprobs, rollout.server_logprobs, config.vllm_importance_sampling_cap
        )
        total = weights * policy + config.ppo_value_coef * value
        return Loss(total.sum(), {name: values.sum() for name, values in per_token.items()} | sums)

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        if stops_early := means["approx_kl"] > self.config.target_kl:
            self.buffer.groups = []
        return {"early_stop_rate": stops_early}

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self._kl_coef, "seen_scores": vars(self._seen_scores)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen_scores = advantages.RunningMeanStd(**state["seen_scores"])
        self._stop_if_far(self.buffer.metrics)
        if self.config.ppo_target:  # a fixed coefficient is the flag's, which may have been changed
            self._kl_coef = state["kl_coef"]

    def _shaped_scores(self, samples: Sequence[ScoredCompletion]) -> tuple[list[float], float]:
        """Normalises and clips the scores, and penalises unfinished ones. Also returns the share clipped."""
        config, scores = self.config, [sample.score for sample in samples]
        limit, penalty = config.ppo_score_clip, config.missing_eos_penalty
        if limit is None:
            limit = _NORMALISED_SCORE_CLIP if config.ppo_score_norm else 0
        if penalty is None:  # text that is only continued has no natural end
            penalty = 0.0 if self.renderer.is_plain else 1.0
        if config.ppo_score_norm:
            scores = advantages.normalise(scores, self.rewards.score_stats or self._seen_scores.add(scores))
        clipped = [min(max(score, -limit), limit) for score in scores] if limit else scores
        share = sum(before != after for before, after in zip(scores, clipped, strict=True)) / len(scores)
        penalties = (0.0 if sample.completion.stopped else penalty for sample in samples)
        return [score - cost for score, cost in zip(clipped, penalties, strict=True)], share

    def _stop_if_far(self, metrics: Metrics) -> None:
        if (limit := self.config.ppo_max_kl) and metrics["kl"] > limit:
            self.stop_reason = f"the KL of {metrics['kl']:.3g} is over --ppo_max_kl {limit:g}"
