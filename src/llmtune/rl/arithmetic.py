"""PPO's and GRPO's arithmetic, as pure functions. A tensor has an entry for each answer token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmtune.models.value_head import MeanStd


@dataclass
class RunningMeanStd:
    """The mean and standard deviation of every score so far, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, scores: Sequence[float]) -> MeanStd:
        for score in scores:
            self.count += 1
            departure = score - self.mean
            self.mean += departure / self.count
            self.squares += departure * (score - self.mean)
        return MeanStd(self.mean, math.sqrt(self.squares / self.count))


def normalise(scores: Sequence[float], spread: MeanStd) -> list[float]:
    return [(score - spread.mean) / (spread.std or 1.0) for score in scores]


def token_rewards(log_ratio: Tensor, score: float, kl_coef: float) -> Tensor:
    """Every token pays for departing from the reference, and the last one earns the answer's score."""
    rewards = -kl_coef * log_ratio
    rewards[-1] += score
    return rewards


def advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation over one answer, after whose last token nothing is earned."""
    surprises = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    estimates = [0.0]
    for surprise in reversed(surprises.tolist()):
        estimates.append(surprise + gamma * lam * estimates[-1])
    return rewards.new_tensor(estimates[:0:-1])


def whiten(parts: Sequence[Tensor]) -> list[Tensor]:
    """To mean 0 and variance 1 over all the parts together."""
    std, mean = torch.std_mean(torch.cat(list(parts)), correction=0)
    return [(part - mean) / (std + 1e-8) for part in parts]


def group_advantages(scores: Tensor, scale: str) -> Tensor:
    """From scores [prompts, answers]: how far each is above its group's mean."""
    centred = scores - scores.mean(1, keepdim=True)
    if scale == "none":
        return centred
    return centred / ((scores.std(1, keepdim=True) if scale == "group" else scores.std()) + 1e-4)


def policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """The clipped surrogate, and where the clip took the gradient away."""
    ratio = log_ratio.exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (clip_high or clip))
    return torch.maximum(free, clipped), clipped > free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def drift(log_ratio: Tensor) -> Tensor:
    """An estimate, never negative, of the KL from the policy that sampled to the one above the ratio."""
    return log_ratio.expm1() - log_ratio


def explained_variance(values: Tensor, returns: Tensor) -> float:
    variance = returns.var(correction=0)
    return (1 - (returns - values).var(correction=0) / variance).item() if variance > 0 else 0.0


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """A proportional controller on the logarithm. The cap keeps one odd rollout from swinging it."""
    return kl_coef * (1 + 0.25 * min(max(kl / target - 1, -0.2), 0.2))
