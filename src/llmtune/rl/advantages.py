"""Turns rewards into advantages, for PPO and GRPO. These functions know no model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmtune.models.value_head import MeanStd


@dataclass
class RunningMeanStd:
    """Keeps the mean and standard deviation of every score so far, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, scores: Sequence[float]) -> MeanStd:
        for score in scores:
            self.count += 1
            deviation = score - self.mean
            self.mean += deviation / self.count
            self.squares += deviation * (score - self.mean)
        return MeanStd(self.mean, math.sqrt(self.squares / self.count))


def normalise(scores: Sequence[float], stats: MeanStd) -> list[float]:
    return [(score - stats.mean) / (stats.std or 1.0) for score in scores]


def token_rewards(log_ratio: Tensor, score: float, kl_coef: float) -> Tensor:
    """Gives each token of a completion its KL penalty, and the last one the completion's score too."""
    rewards = -kl_coef * log_ratio
    rewards[-1] += score
    return rewards


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Computes A_t = sum_k (gamma lam)^k delta_{t+k} over one completion. All tensors are [tokens].

    The TD error is delta_t = r_t + gamma V_{t+1} - V_t, with V = 0 after the last token.
    See Schulman et al. (2015), https://arxiv.org/abs/1506.02438.
    """
    td_errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    estimates = [0.0]
    for td_error in reversed(td_errors.tolist()):
        estimates.append(td_error + gamma * lam * estimates[-1])
    return rewards.new_tensor(estimates[:0:-1])


def whiten(parts: Sequence[Tensor]) -> list[Tensor]:
    """Scales the parts to mean 0 and variance 1 over all of them together."""
    std, mean = torch.std_mean(torch.cat(list(parts)), correction=0)
    return [(part - mean) / (std + 1e-8) for part in parts]


def group_advantages(scores: Tensor, scale: str) -> Tensor:
    """Computes how far each of the scores [prompts, completions] is above its group's mean."""
    centred = scores - scores.mean(1, keepdim=True)
    if scale == "none":
        return centred
    return centred / ((scores.std(1, keepdim=True) if scale == "group" else scores.std()) + 1e-4)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    variance = returns.var(correction=0)
    return (1 - (returns - values).var(correction=0) / variance).item() if variance > 0 else 0.0


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """Moves the coefficient in proportion to the KL's error, which is capped against one odd rollout."""
    return kl_coef * (1 + 0.25 * min(max(kl / target - 1, -0.2), 0.2))
