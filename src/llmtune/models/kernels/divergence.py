"""Computes the KL between a student's and a teacher's whole distributions, a few tokens at a time."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from llmtune.models.kernels.logprobs import ChunkedHead, bias_of

_LOGITS_AT_ONCE = 2**24  # 64 MB in fp32


@dataclass(frozen=True)
class TeacherHead:
    """Holds the teacher's lm_head, whole, so that a micro-batch needs only the teacher's hidden states."""

    weight: Tensor  # [vocabulary, size]
    bias: Tensor | None
    form: ChunkedHead
    is_reverse: bool  # KL(student || teacher), rather than KL(teacher || student)
    end_ids: list[int]  # the teacher's end token and the student's, whose logits change places; or none

    @classmethod
    def of(
        cls, head: Any, form: ChunkedHead, device: torch.device, is_reverse: bool, end_ids: list[int]
    ) -> Self:
        """Takes new tensors on the same memory, which keep that memory if an engine shards the teacher."""
        bias = bias_of(head)
        return cls(
            head.weight.detach().to(device),
            bias if bias is None else bias.detach().to(device),
            form,
            is_reverse,
            end_ids,
        )

    def __deepcopy__(self, _: Any) -> Self:
        return self  # which never changes

    def from_hidden(
        self, head: nn.Module, form: ChunkedHead, hidden: Tensor, teacher: Tensor, targets: Tensor
    ) -> list[Tensor]:
        """Returns the targets' log-probabilities, whether each is the top, and the KL at each.

        The hidden states are [targets, size]. Each part's logits are freed, and computed again in backward.
        """

        def of_part(
            weight: Tensor, bias: Tensor | None, own: Tensor, other: Tensor, ids: Tensor
        ) -> list[Tensor]:
            return self.from_logits(form.logits(linear(own, weight, bias)), other, ids)

        size = max(_LOGITS_AT_ONCE // len(self.weight), 1)
        parts = [
            checkpoint(
                of_part, head.weight, bias_of(head), *part, use_reentrant=False, preserve_rng_state=False
            )
            for part in zip(hidden.split(size), teacher.split(size), targets.split(size), strict=True)
        ]
        return list(map(torch.cat, zip(*parts, strict=True)))

    def from_logits(self, logits: Tensor, teacher: Tensor, targets: Tensor) -> list[Tensor]:
        """Does the same from the student's logits [targets, vocabulary]."""
        width = min(
            logits.shape[1], len(self.weight)
        )  # models of one family pad their vocabulary differently
        own = logits[:, :width].float().log_softmax(1)
        with torch.no_grad():
            other = self.form.logits(linear(teacher.to(self.weight.dtype), self.weight, self.bias))[
                :, :width
            ].log_softmax(1)
            if self.end_ids:
                other[:, self.end_ids] = other[:, self.end_ids[::-1]]
        first, second = (own, other) if self.is_reverse else (other, own)
        kl = (first.exp() * (first - second)).sum(1)
        return [own.gather(1, targets[:, None])[:, 0], own.argmax(1) == targets, kl]
