"""Checks PPO's formulas against plain loops."""

import math
import statistics

import pytest
import torch

from llmtune.models.value_head import MeanStd
from llmtune.rl.advantages import (
    RunningMeanStd,
    adapt_kl_coef,
    explained_variance,
    gae,
    normalise,
    token_rewards,
    whiten,
)
from llmtune.rl.losses import approx_kl, policy_loss, value_loss


def noise(seed, count=9):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def test_the_score_falls_on_the_last_token_only():
    rewards = token_rewards(torch.tensor([1.0, -2.0, 3.0]), score=5.0, kl_coef=0.5)
    assert rewards.tolist() == [-0.5, 1.0, 3.5]


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0.95), (0.9, 0.5), (0.9, 0)])
@pytest.mark.parametrize("length", [1, 9])
def test_advantages_are_discounted_sums_of_td_errors(gamma, lam, length):
    rewards, values = noise(0, length), noise(1, length)
    r, v = rewards.tolist(), [*values.tolist(), 0]
    expected = [
        sum((gamma * lam) ** (k - t) * (r[k] + gamma * v[k + 1] - v[k]) for k in range(t, length))
        for t in range(length)
    ]
    assert gae(rewards, values, gamma, lam).tolist() == pytest.approx(expected, abs=1e-5)


def test_whitening_is_over_all_answers_together():
    parts = [noise(0, 1), noise(1, 5) + 3]
    flat = torch.cat(parts).tolist()
    expected = [(value - statistics.fmean(flat)) / statistics.pstdev(flat) for value in flat]
    assert torch.cat(whiten(parts)).tolist() == pytest.approx(expected, abs=1e-5)
    assert whiten([torch.ones(1)])[0].tolist() == [0]


def test_the_policy_loss_has_no_gradient_beyond_the_clip():
    log_ratio, advantages = (noise(0, 50) / 3).requires_grad_(), noise(1, 50)
    losses, clipped = policy_loss(log_ratio, advantages, 0.2)
    losses.sum().backward()
    assert 0 < clipped.sum() < 50
    for index, advantage in enumerate(advantages.tolist()):
        ratio = math.exp(log_ratio[index].item())
        bounded = min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8)
        assert losses[index].item() == pytest.approx(-advantage * bounded, abs=1e-5)
        assert clipped[index] == (bounded != ratio)
        assert log_ratio.grad[index].item() == pytest.approx(
            -advantage * ratio * (bounded == ratio), abs=1e-5
        )


def test_the_value_loss_takes_the_worse_of_clipped_and_free():
    values, old, returns = noise(0), noise(1), noise(2)
    expected = [
        max((new - goal) ** 2, (min(max(new, was - 0.2), was + 0.2) - goal) ** 2) / 2
        for new, was, goal in zip(values.tolist(), old.tolist(), returns.tolist(), strict=True)
    ]
    assert value_loss(values, old, returns, 0.2).tolist() == pytest.approx(expected, abs=1e-5)


def test_the_expected_approx_kl_is_the_kl():
    old, new = noise(0).log_softmax(0), noise(1).log_softmax(0)
    torch.testing.assert_close(old.exp() @ approx_kl(new - old), old.exp() @ (old - new))


@pytest.mark.parametrize(("share", "expected"), [(1, 1), (0, 0), (0.5, 0.75), (-1, -3)])
def test_explained_variance(share, expected):
    assert explained_variance(share * noise(0) + 7, noise(0)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("kl", "factor"), [(6, 1), (6.6, 1.025), (600, 1.05), (-1, 0.95)])
def test_the_kl_coefficient_follows_the_error_within_bounds(kl, factor):
    assert adapt_kl_coef(0.1, kl, target=6) == pytest.approx(0.1 * factor)


def test_the_running_spread_is_that_of_all_scores():
    scores, running = (noise(0) + 1e6).tolist(), RunningMeanStd()
    running.add(scores[:2])
    assert running.add(scores[2:]) == pytest.approx((statistics.fmean(scores), statistics.pstdev(scores)))


def test_scores_are_normalised_even_if_all_are_equal():
    assert normalise([-9, 2], MeanStd(1, 2)) == [-5, 0.5]
    assert normalise([9, 9], MeanStd(9, 0)) == [0, 0]
