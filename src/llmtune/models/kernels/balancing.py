"""Computes a mixture of experts' balancing loss over a micro-batch that is split among ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from llmtune.distributed.sequence import Split, all_gather


def balancing_loss(router_logits: Sequence[Tensor], config: PreTrainedConfig, split: Split) -> Tensor:
    """Returns E * sum_e f_e * p_e, from each layer's logits [this rank's tokens, E experts].

    f_e is the share of tokens that go to expert e, and p_e is its mean probability, both over all layers and
    ranks. See Fedus et al. (2021), https://arxiv.org/abs/2101.03961.
    """
    top_k, by_layer = config.get_text_config().num_experts_per_tok, []
    for logits in router_logits:
        probabilities = logits[: split.local_tokens].softmax(1).float()
        is_chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
        by_layer.append(torch.stack([is_chosen.sum(0), probabilities.sum(0)]))
    sums = all_gather(torch.stack(by_layer).sum(0), split.axis).sum(1)
    shares, means = sums / (split.tokens * len(router_logits))
    return len(shares) * (shares * means).sum()
