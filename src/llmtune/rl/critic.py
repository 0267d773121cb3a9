"""Gives the policy a critic: a value head on its own hidden states, or a model of its own."""

import logging
from dataclasses import replace

from peft import PeftModel
from transformers import PreTrainedModel

from llmtune.config.options import Config
from llmtune.models.companions import frozen_copy
from llmtune.models.loading.adapters import merged
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.prefix import has_prefix
from llmtune.models.methods.tuning import add_method
from llmtune.models.placement import cast
from llmtune.models.scorer import Scorer
from llmtune.models.value_head import ValueHead, starting_value_head
from llmtune.rl.rewards.base import Reward
from llmtune.rl.rewards.model import RewardModel

logger = logging.getLogger(__name__)


def add_critic(policy: Scorer, source: ModelSource, config: Config, reward: Reward) -> str:
    """Returns what it is, in words."""
    if config.critic == "shared":
        policy.value_head = starting_value_head(policy.lm, source, config)
        return "a value head on the policy"

    if isinstance(reward, RewardModel) and reward.source.reads_ids_of(source):
        like_policy = replace(reward.source, quantization=source.quantization)
        critic, origin = reward.build(like_policy, policy.placement, policy, source)[0], "the reward model"
        assert critic.value_head is not None
        if config.ppo_score_norm and critic.value_head.spread:  # it is to predict normalised scores
            critic.value_head.weight.data /= critic.value_head.spread.std or 1.0
        if config.reward_weights and config.reward_weights[0] < 0:
            critic.value_head.weight.data.neg_()
    else:
        logger.warning("The critic starts from the policy: %s is no rm run with its vocabulary.", reward.name)
        critic, origin = Scorer(frozen_copy(policy.lm), policy.placement), "the policy"
        critic.take_paths_of(policy)
        critic.value_head, critic.values_only = ValueHead(policy.lm), True

    critic.lm = _trainable(critic.lm, source, config)
    if has_prefix(critic.lm) or not (policy.kernels and critic.kernels):
        policy.kernels = critic.kernels = ()  # the two take the same rows
    cast(
        (weight for weight in critic.lm.parameters() if weight.requires_grad),
        policy.placement.precision.master,
    )
    policy.critic = critic
    return f"its own {'adapter' if isinstance(critic.lm, PeftModel) else 'model'}, started from {origin}"


def _trainable(
    lm: PreTrainedModel | PeftModel, source: ModelSource, config: Config
) -> PreTrainedModel | PeftModel:
    """By the policy's method, unless it has an adapter that can be trained on."""
    if has_prefix(lm):
        lm.active_peft_config.inference_mode = False
        lm.prompt_encoder.requires_grad_(True)
    elif isinstance(lm, PeftModel) and config.trains_adapter:
        lm.set_requires_grad(lm.active_adapter, True)
    else:
        lm = add_method(merged(lm) if isinstance(lm, PeftModel) else lm, source, config)
    return lm
