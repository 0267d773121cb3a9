"""Computes a mixture of experts' balancing loss for each sequence, so that batching does not change it."""

from collections.abc import Sequence

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from llmtune.data.batches import TokenBatch, tensor_like, to_device
from llmtune.distributed.mesh import ALONE
from llmtune.distributed.sequence import all_gather


def balancing_losses(
    lm: PreTrainedModel | PeftModel, router_logits: Sequence[Tensor], batch: TokenBatch, pools: bool = False
) -> Tensor:
    """Returns E * sum_e f_e * p_e for each sequence, from each layer's logits [local tokens, E experts].

    f_e is the share of the sequence's tokens that go to expert e, and p_e is its mean probability, both over
    all layers. See Fedus et al. (2021), https://arxiv.org/abs/2101.03961. If it `pools`, each sequence gets
    the loss of the whole micro-batch.
    """
    top_k = getattr(lm, "num_experts_per_tok", None) or lm.config.get_text_config().num_experts_per_tok
    device, axis = batch.input_ids.device, batch.split.axis if batch.split else ALONE
    choices, probabilities = (torch.zeros(router_logits[0].shape, device=device) for _ in range(2))
    for logits in router_logits:
        of_layer = logits.to(device).softmax(1).float()
        choices.scatter_add_(1, of_layer.topk(top_k).indices, choices.new_ones(()).expand_as(choices))
        probabilities = probabilities + of_layer

    # A token of a shared prefix counts in each of its sequences.
    sequences = [sorted(set().union(*batch.token_indices))] if pools else batch.token_indices
    members = [
        (number, index // axis.size)
        for number, indices in enumerate(sequences)
        for index in indices
        if index % axis.size == axis.rank
    ]
    owners, tokens = to_device(torch.tensor(members, dtype=torch.long).view(-1, 2), device).T
    by_token = torch.stack([choices, probabilities], dim=1)[tokens]
    sums = by_token.new_zeros(len(sequences), *by_token.shape[1:]).index_add(0, owners, by_token)
    sums = all_gather(sums, axis).sum(1) if batch.split else sums
    rows = tensor_like([len(indices) * len(router_logits) for indices in sequences], sums)
    shares, means = (sums / rows[:, None, None]).unbind(1)
    return shares.shape[1] * (shares * means).sum(1).expand(len(batch.token_indices))
