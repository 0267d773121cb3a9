"""Gives the policy a critic: a value head on its own hidden states, or a model of its own."""

import logging
from dataclasses import replace

from peft import PeftModel
from transformers import PreTrainedModel

from llmtune.distributed.precision import cast
from llmtune.models.auxiliary import Policy, frozen_copy
from llmtune.models.loading.adapters import merged
from llmtune.models.methods.method import Method
from llmtune.models.modules import has_prefix
from llmtune.models.value_head import ValueHead, starting_value_head
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.reward_model import RewardModel
from llmtune.rewards.weighted import RewardSources

logger = logging.getLogger(__name__)


def shared(policy: Policy, stage: str) -> tuple[ModelWrapper, str]:
    """Returns a model that gives values too, and a description of its critic."""
    head = starting_value_head(policy.model.lm, policy.source, stage)
    return policy.model.variant(value_head=head), "a value head on the policy"


def separate(
    policy: Policy, method: Method, rewards: RewardSources, normalises: bool
) -> tuple[ModelWrapper, str]:
    """Does the same with a second model. With `normalises`, it predicts normalised scores."""
    model = policy.model
    reward = (*rewards.models, *rewards.functions)[0]
    if isinstance(reward, RewardModel) and reward.source.reads_ids_of(policy.source):
        like_policy = replace(reward.source, quantization=policy.source.quantization)
        start, origin = reward.build(like_policy, model.placement, policy)[0], "the reward model"
        assert start.value_head is not None
        start.value_head.bias = 0.0  # it would not follow the scaling below
        if normalises and (stats := start.value_head.score_stats):
            start.value_head.weight.data /= stats.std or 1.0
        if rewards.weights[0] < 0:
            start.value_head.weight.data.neg_()
    else:
        logger.warning("The critic starts from the policy: %s is no rm run with its vocabulary.", reward.name)
        head, origin = ValueHead(model.lm), "the policy"
        start = ModelWrapper(frozen_copy(model.lm), model.placement, model.paths, value_head=head, gives=None)

    lm = _trainable(start.lm, method)
    cast((weight for weight in lm.parameters() if weight.requires_grad), model.placement.precision.master)
    paths, critic_paths = model.paths, start.paths
    if has_prefix(lm) or not (paths.kernels and critic_paths.kernels):
        paths, critic_paths = paths.padded(), critic_paths.padded()  # the two take the same micro-batches
    description = f"its own {'adapter' if isinstance(lm, PeftModel) else 'model'}, started from {origin}"
    return model.variant(paths=paths, critic=start.variant(lm=lm, paths=critic_paths)), description


def _trainable(lm: PreTrainedModel | PeftModel, method: Method) -> PreTrainedModel | PeftModel:
    """Applies the policy's method, unless the model has an adapter that can be trained further."""
    if has_prefix(lm):
        lm.active_peft_config.inference_mode = False
        lm.prompt_encoder.requires_grad_(True)
    elif isinstance(lm, PeftModel) and method.trains_adapter:
        lm.set_requires_grad(lm.active_adapter, True)
    else:
        lm = method.apply(merged(lm) if isinstance(lm, PeftModel) else lm)
    return lm
