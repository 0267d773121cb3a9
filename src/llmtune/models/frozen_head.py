"""Log-probabilities under a head that is not trained, in two matrix products instead of three.

The gradient of a log-probability is the target's row of the head less the mean row under the softmax. That
mean is summed while each slice of logits is at hand, so the backward pass has nothing to compute again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


class FrozenHeadLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        width: int,
    ) -> tuple[Tensor, Tensor]:
        """From hidden [targets, size]: each target's log-probability, and whether it is the highest."""
        own = hidden.new_zeros(len(targets), dtype=torch.float32)  # the target's logit
        # The other tokens are summed apart from the target, or rounding would drown a sure one's gradient.
        top = torch.full_like(own, torch.finfo(own.dtype).min)
        mass, rows = torch.zeros_like(own), torch.zeros_like(hidden, dtype=torch.float32)  # relative to top
        for start in range(0, len(weight), width):
            part = slice(start, start + width)
            logits = linear(hidden, weight[part], None if bias is None else bias[part]).float()
            if scale != 1:
                logits *= scale
            (here,) = torch.where(targets // width == start // width)
            own[here] = logits[here, targets[here] - start]
            logits[here, targets[here] - start] = float("-inf")

            earlier_top, top = top, torch.maximum(top, logits.amax(1))
            shares, decay = logits.sub_(top[:, None]).exp_(), (earlier_top - top).exp_()
            mass = mass * decay + shares.sum(1)
            rows.mul_(decay[:, None]).add_(shares @ weight[part])

        others_log_odds = top + mass.log() - own
        slope = scale * others_log_odds.sigmoid()[:, None] * (weight[targets] - rows / mass[:, None])
        ctx.save_for_backward(slope)
        return torch.nn.functional.logsigmoid(-others_log_odds), own > top

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (slope,) = ctx.saved_tensors
        return gradient[:, None] * slope, None, None, None, None, None
