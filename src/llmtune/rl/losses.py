"""Defines the losses of the preference and RL stages. These functions know no model.

Preference losses take `rewards` [pairs, 2], with the chosen completion first, and return [pairs]. The others
take and return [completion tokens].
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def sigmoid(rewards: Tensor, smoothing: float = 0.0, margin: Tensor | float = 0.0) -> Tensor:
    """Computes -(1 - e) log sigmoid(d) - e log sigmoid(-d), where d = r_chosen - r_rejected - margin.

    This is the Bradley-Terry loss of reward models, DPO (https://arxiv.org/abs/2305.18290) and SimPO
    (https://arxiv.org/abs/2405.14734).
    """
    lead = rewards[:, 0] - rewards[:, 1] - margin
    return -(1 - smoothing) * logsigmoid(lead) - smoothing * logsigmoid(-lead)


def ipo(rewards: Tensor, beta: float) -> Tensor:
    """Computes (h - 1 / (2 beta))^2, where beta h = r_chosen - r_rejected (https://arxiv.org/abs/2310.12036)."""
    return ((rewards[:, 0] - rewards[:, 1] - 0.5) / beta) ** 2


def odds_ratio(rewards: Tensor, beta: float) -> Tensor:
    """Computes ORPO's -beta log sigmoid(log(odds_chosen / odds_rejected)) (https://arxiv.org/abs/2403.07691)."""
    logprobs = (rewards / beta).clamp(max=-1e-7)  # a certain completion has no finite odds
    log_odds = logprobs - (-logprobs.expm1()).log()
    return -beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])


def policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns -min(ratio A, clip(ratio) A), and where the clip took the gradient away.

    See Schulman et al. (2017), https://arxiv.org/abs/1707.06347.
    """
    ratio = log_ratio.exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (clip_high or clip))
    return torch.maximum(free, clipped), clipped > free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Returns half the larger squared error: of the value, or of the value clipped to near the old one."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def approx_kl(log_ratio: Tensor) -> Tensor:
    """Estimates KL(q || p) as p/q - 1 - log(p/q), from log(p/q) at samples of q. It is never negative."""
    return log_ratio.expm1() - log_ratio


def importance_weights(
    logprobs: Tensor, server_logprobs: Tensor, cap: float
) -> tuple[Tensor | float, dict[str, Tensor]]:
    """Returns min(p / p_server, cap), which corrects for tokens that a server drew, and sums to log.

    This is truncated importance sampling (Ionides, 2008), token by token.
    """
    if not len(server_logprobs):
        return 1.0, {}
    log_ratio = logprobs - server_logprobs
    ratio = log_ratio.exp()
    return ratio.clamp(max=cap), {
        "sampling_logp_difference": log_ratio.abs().sum(),
        "vllm_truncated": (ratio > cap).sum(),
    }
