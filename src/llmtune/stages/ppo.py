"""PPO: sample answers, reward them, and take a few clipped steps towards the better ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from llmtune.config.options import Config
from llmtune.data.batches import tensor_like
from llmtune.data.examples import Example
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scorer, Scores
from llmtune.rl import arithmetic
from llmtune.rl.arithmetic import RunningMeanStd, normalise
from llmtune.rl.critic import add_critic
from llmtune.rl.online import OnlineStage
from llmtune.rl.rollouts import Answer, summarise
from llmtune.training.stage import Loss
from llmtune.training.steps import RolloutSchedule


class ProximalPolicyOptimisation(OnlineStage):
    rates: ClassVar = {"lora": 5e-4, "full": 5e-6, "freeze": 2e-5, "prefix": 2e-3, "projected": 2e-5}

    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        self.pace = RolloutSchedule(config.ppo_buffer_size, config.ppo_epochs)
        self.kl_coef = config.ppo_kl_coef
        self.seen_scores = RunningMeanStd()
        # Text that is only continued has no natural end.
        penalty, clip = config.missing_eos_penalty, config.ppo_score_clip
        self.unfinished_penalty = float(not self.renderer.is_plain) if penalty is None else penalty
        self.score_clip = (5.0 * config.ppo_score_norm if clip is None else clip) or math.inf

    def equip(self, scorer: Scorer) -> list[nn.Module]:
        frozen = super().equip(scorer)
        self.facts["critic"] = add_critic(scorer, self.source, self.config, self.rollouts.rewards[0])
        return frozen

    def learning_rates(self) -> dict[nn.Module, float]:
        scorer, rate = self.runtime.scorer, self.config.critic_learning_rate
        if scorer.critic:
            return {scorer.critic: rate} if rate else {}
        assert scorer.value_head is not None
        return {scorer.value_head: rate or 3e-4}

    def learn_from(self, answers: Sequence[Answer]) -> tuple[list[Example], dict[str, float]]:
        config, figures = self.config, summarise(answers)
        scores = [answer.score for answer in answers]
        if config.ppo_score_norm:
            scores = normalise(scores, self.rollouts.known_spread or self.seen_scores.add(scores))

        values, advantages = [answer.policy.values for answer in answers], []
        for answer, score, value in zip(answers, scores, values, strict=True):
            clipped = min(max(score, -self.score_clip), self.score_clip)
            earned = clipped if answer.completion.stopped else clipped - self.unfinished_penalty
            rewards = arithmetic.token_rewards(answer.log_ratio, earned, self.kl_coef)
            advantages.append(arithmetic.advantages(rewards, value, config.ppo_gamma, config.ppo_lambda))
        returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]

        examples = []
        for answer, advantage, gain in zip(answers, arithmetic.whiten(advantages), returns, strict=True):
            kept = torch.stack(
                [answer.policy.logprobs, answer.policy.values, advantage, gain], dim=1
            ).tolist()
            examples.append(
                Example(answer.completion.prompt.row, [answer.completion.sequence], {"per_token": kept})
            )

        figures["clipped_scores"] = sum(abs(score) > self.score_clip for score in scores) / len(scores)
        figures["explained_variance"] = arithmetic.explained_variance(torch.cat(values), torch.cat(returns))
        figures["kl_coef"] = self.kl_coef
        if config.ppo_target:
            self.kl_coef = arithmetic.adapt_kl_coef(self.kl_coef, figures["kl"], config.ppo_target)
        if config.ppo_max_kl and figures["kl"] > config.ppo_max_kl:
            self.stop_reason = f"the KL of {figures['kl']:.3g} is over --ppo_max_kl {config.ppo_max_kl:g}"
        return examples, figures

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        config = self.config
        kept = tensor_like(
            [token for each in examples for token in each.extras["per_token"]], scores.logprobs
        )
        old_logprobs, old_values, advantages, returns = kept.unbind(1)  # each [answer tokens]
        log_ratio = scores.logprobs - old_logprobs
        policy, clipped = arithmetic.policy_loss(log_ratio, advantages, config.ppo_clip)
        value = arithmetic.value_loss(scores.values, old_values, returns, config.ppo_value_clip)
        tallies = {
            "policy_loss": policy,
            "value_loss": value,
            "clip_fraction": clipped,
            "drift": arithmetic.drift(log_ratio),
        }
        total = policy + config.ppo_value_coef * value
        return Loss(total.sum(), {name: values.sum() for name, values in tallies.items()})

    def after_step(self, means: Mapping[str, float]) -> dict[str, float]:
        if has_drifted := means["drift"] > self.config.ppo_max_drift:
            self.give_up_rollout()
        return self.figures | {"early_stop_rate": has_drifted}

    def state(self) -> dict[str, Any]:
        return super().state() | {"kl_coef": self.kl_coef, "seen_scores": vars(self.seen_scores)}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.seen_scores = RunningMeanStd(**state["seen_scores"])
        if self.config.ppo_target:  # a fixed coefficient is the flag's, which may have been changed
            self.kl_coef = state["kl_coef"]
