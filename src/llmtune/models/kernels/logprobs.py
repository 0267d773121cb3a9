"""Computes the targets' log-probabilities from hidden states, a slice of the vocabulary at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig
from trl.kernels import ChunkedLogProbFunction

from llmtune.models.families import quirks_of
from llmtune.models.kernels.onednn import product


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
        """Returns each target's log-probability from hidden [targets, size], and whether it is the top."""
        target_logits = hidden.new_zeros(len(targets), dtype=torch.float32)  # the target's logit
        # The other tokens are summed apart from the target, or rounding would drown a sure one's gradient.
        top = torch.full_like(target_logits, torch.finfo(target_logits.dtype).min)
        mass, rows = (
            torch.zeros_like(target_logits),
            torch.zeros_like(hidden, dtype=torch.float32),
        )  # relative to top
        for start in range(0, len(weight), width):
            part = slice(start, start + width)
            logits = product(hidden, weight[part], None if bias is None else bias[part]).float()
            if scale != 1:
                logits *= scale
            (here,) = torch.where(targets // width == start // width)
            target_logits[here] = logits[here, targets[here] - start]
            logits[here, targets[here] - start] = float("-inf")

            earlier_top, top = top, torch.maximum(top, logits.amax(1))
            shares, decay = logits.sub_(top[:, None]).exp_(), (earlier_top - top).exp_()
            mass = mass * decay + shares.sum(1)
            rows.mul_(decay[:, None]).add_(product(shares, weight[part].T))

        others_log_odds = top + mass.log() - target_logits
        grad = scale * others_log_odds.sigmoid()[:, None] * (weight[targets] - rows / mass[:, None])
        ctx.save_for_backward(grad)
        return torch.nn.functional.logsigmoid(-others_log_odds), target_logits > top

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        return gradient[:, None] * grad, None, None, None, None, None


# On a CPU a slice of logits should stay in cache; a GPU wants fewer, larger products.
_CPU_SLICE, _GPU_SLICE = 2048, 16384
_CPU_TARGETS = 4096  # at once, as in trl's kernel


class HeadWeights(NamedTuple):
    """A head that trains some tokens' rows makes a merged copy whenever its `weight` is read."""

    weight: Tensor  # [vocabulary, size]
    bias: Tensor | None

    @classmethod
    def of(cls, head: Any) -> "HeadWeights":
        layer = head.original_module if isinstance(head, TrainableTokensWrapper) else head
        return cls(head.weight, getattr(layer, "bias", None))

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadWeights":
        return HeadWeights(function(self.weight), None if self.bias is None else function(self.bias))


@dataclass(frozen=True)
class ChunkedHead:
    """Applies the head in slices, with the model's scale and soft-cap. The probe checks the result."""

    scale: float
    softcap: float | None
    device_type: str | None = None  # that a trace stands for; by default that of the tensors

    @classmethod
    def of(cls, head: nn.Module, config: PreTrainedConfig) -> "ChunkedHead | None":
        """Returns None for a head with an adapter on it, whose `weight` is not all that it computes."""
        if isinstance(head, BaseTunerLayer):
            return None
        quirks = quirks_of(config)
        return cls(quirks.logit_scale, quirks.logit_softcap)

    def logits(self, products: Tensor) -> Tensor:
        """Turns the products of hidden states and the head's weight into the model's logits, in fp32."""
        logits = products.float() if self.scale == 1 else products.float() * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    def __call__(
        self, head: HeadWeights, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the targets' log-probabilities, whether each is the top, and any entropies."""
        is_cpu = (self.device_type or hidden.device.type) == "cpu"
        width = _CPU_SLICE if is_cpu else _GPU_SLICE
        bias = head.bias
        is_frozen = not head.weight.requires_grad and not getattr(bias, "requires_grad", False)
        # A GPU keeps trl's Triton kernel, which passes over each slice of logits only once.
        if is_frozen and hidden.requires_grad and is_cpu and not (self.softcap or entropy):
            scale = self.scale / temperature
            chunks = zip(hidden.split(_CPU_TARGETS), targets.split(_CPU_TARGETS), strict=True)
            parts = [
                FrozenHeadLogProbs.apply(states, head.weight, bias, ids, scale, width)
                for states, ids in chunks
            ]
            logprobs, is_top = map(torch.cat, zip(*parts, strict=True))
            return logprobs, is_top, logprobs.new_zeros(0)
        outputs = ("is_top1", "entropy") if entropy else ("is_top1",)
        logprobs, entropies, _, _, is_top, *_ = ChunkedLogProbFunction.apply(
            hidden, head.weight, bias, targets, temperature, width, self.softcap, self.scale, outputs
        )
        return logprobs, is_top, entropies if entropy else logprobs.new_zeros(0)


def from_logits(
    logits: Tensor, targets: Tensor, temperature: float = 1.0, entropy: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes what `ChunkedHead` does, from whole logits [targets, vocabulary]."""
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    entropies = logprobs.new_zeros(0)
    if entropy:  # `torch.special.entr` takes four times as long
        entropies = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)
    return logprobs.gather(1, targets[:, None]).squeeze(1), logits.argmax(-1) == targets, entropies
