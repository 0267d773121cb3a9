"""Opens a model that gives scores: a run of the rm stage, or any classifier."""

from llmtune.config.options import Config
from llmtune.data.rendering import ChatRenderer
from llmtune.errors import UsageError
from llmtune.models.placement import check_device
from llmtune.models.source import ModelSource, open_other
from llmtune.rl.classifier import Classifier
from llmtune.rl.reward_model import RewardModel

Judge = RewardModel | Classifier


def open_reward_model(name: str, config: Config, policy: ChatRenderer) -> Judge:
    """For the answers of a policy."""
    check_device("reward_model_device", config.reward_model_device)
    source = open_other(name, config, config.reward_model_quantization_bit, causal=False)
    return as_judge(name, source, config, separator="" if policy.is_plain else "\n\n")


def as_judge(name: str, source: ModelSource, config: Config, separator: str = "\n\n") -> Judge:
    if source.stage != "rm":
        return Classifier(name, source, config, separator)
    if config.reward_label is not None:
        raise UsageError(f"--reward_label has no effect: {name} is an rm run, which gives one score.")
    return RewardModel(name, source, config)
