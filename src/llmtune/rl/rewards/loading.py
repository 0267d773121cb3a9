"""Opens the models that give scores: runs of the rm stage, and classifiers."""

from collections.abc import Sequence

from llmtune.config.options import Config
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource, open_other
from llmtune.models.placement import check_device
from llmtune.rl.rewards.classifier import Classifier
from llmtune.rl.rewards.model import RewardModel

Judge = RewardModel | Classifier


def open_reward_models(config: Config, policy: ChatRenderer) -> list[Judge]:
    """For the answers of a policy."""
    check_device("reward_model_device", config.reward_model_device)
    bits = config.reward_model_quantization_bit
    named = [(name, open_other(name, config, bits, causal=False)) for name in config.reward_model]
    return as_judges(named, config, separator="" if policy.is_plain else "\n\n")


def as_judges(
    named: Sequence[tuple[str, ModelSource]], config: Config, separator: str = "\n\n"
) -> list[Judge]:
    judges: list[Judge] = [
        RewardModel(name, source, config)
        if source.stage == "rm"
        else Classifier(name, source, config, separator)
        for name, source in named
    ]
    has_classes = any(
        isinstance(each, Classifier) and (each.has_classes or not judges[1:]) for each in judges
    )
    if config.reward_label is not None and not has_classes:
        raise UsageError(f"--reward_label has no effect: {judges[0].name} gives one score.")
    return judges
