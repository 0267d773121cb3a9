"""Chooses the weight of a mixture of experts' balancing loss, which transformers drops by default."""

import logging
import math

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from llmtune.data.batches import pad
from llmtune.data.examples import TokenSequence
from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError
from llmtune.models.families import quirks_of
from llmtune.models.kernels.balancing import balancing_losses
from llmtune.models.kernels.comparison import TOLERANCE, problem_of
from llmtune.models.modules import has_prefix

logger = logging.getLogger(__name__)

_ROUTER_NAMES = {"gate", "router"}


def router_weight(lm: PreTrainedModel | PeftModel, setting: float | str, stage_balances: bool) -> float:
    """With a frozen router, the loss falls only by bending the hidden states, so "auto" leaves it out."""
    if not setting or (setting == "auto" and not (stage_balances and _trains_router(lm))):
        return 0.0
    weight = quirks_of(lm.config).router_loss_weight
    if weight and has_prefix(lm):  # peft lengthens the mask, which then no longer fits the router's logits
        if not isinstance(setting, str):
            raise UsageError("--moe_aux_loss_coef cannot go with --finetuning_type prefix.")
        logger.warning("A prefix is trained without the model's router loss.")
        return 0.0
    if weight is not None and _computes_router_loss(lm):
        return weight if isinstance(setting, str) else setting
    if not isinstance(setting, str):
        raise UsageError("--moe_aux_loss_coef has no effect: this model has no router loss.")
    return 0.0


def _trains_router(lm: PreTrainedModel | PeftModel) -> bool:
    trained = (name for name, weight in lm.named_parameters() if weight.requires_grad)
    return any(_ROUTER_NAMES.intersection(name.split(".")) for name in trained)


@torch.no_grad()
def _computes_router_loss(lm: PreTrainedModel | PeftModel) -> bool:
    """Some models declare a weight, but compute no such loss. One with another formula is refused."""
    with runnable(lm):
        batch = pad([TokenSequence.unlabelled([0, 1, 2, 3])]).to(lm.device)
        output = lm(input_ids=batch.input_ids, use_cache=False, output_router_logits=True)
    if getattr(output, "aux_loss", None) is None:
        return False

    def compare() -> None:
        [loss] = balancing_losses(lm, output.router_logits, batch).tolist()
        if not math.isclose(loss, output.aux_loss, rel_tol=TOLERANCE[output.router_logits[0].dtype]):
            raise ArithmeticError("it has another formula")

    if problem := problem_of(compare):
        raise UsageError(
            f"llmtune cannot compute this model's router loss: {problem}. Add --moe_aux_loss_coef 0."
        )
    return True
