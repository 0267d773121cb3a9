"""The losses of DPO and its kin, as pure functions of rewards [pairs, 2], with the better answer first."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def sigmoid(rewards: Tensor, smoothing: float, margin: float = 0.0) -> Tensor:
    lead = rewards[:, 0] - rewards[:, 1] - margin
    return -(1 - smoothing) * logsigmoid(lead) - smoothing * logsigmoid(-lead)


def ipo(rewards: Tensor, beta: float) -> Tensor:
    return ((rewards[:, 0] - rewards[:, 1] - 0.5) / beta) ** 2


def odds_ratio(rewards: Tensor, beta: float) -> Tensor:
    logprobs = (rewards / beta).clamp(max=-1e-7)  # a certain answer has no finite odds
    log_odds = logprobs - (-logprobs.expm1()).log()
    return -beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
