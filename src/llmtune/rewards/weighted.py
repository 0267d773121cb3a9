"""Opens a run's reward models and functions, and adds up their scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.stage_options import RewardConfig, RewardOptions
from llmtune.data.chat.preprocessing import ChatPreprocessor, own_format
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import PromptEncoder, QuestionEncoder
from llmtune.errors import RewardError, UsageError
from llmtune.generation.completion import Completion
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.opening import open_other
from llmtune.models.loading.source import ModelSource
from llmtune.models.placement import Placement, check_device
from llmtune.models.value_head import MeanStd
from llmtune.rewards.base import LoadedRewardModel, Reward
from llmtune.rewards.classifier import Classifier
from llmtune.rewards.function import RewardFunction
from llmtune.rewards.metric import MetricReward
from llmtune.rewards.metrics.built_in import METRICS, ReferenceCheck, is_built_in
from llmtune.rewards.reward_model import RewardModel
from llmtune.rewards.user_code.calling import label_of
from llmtune.rewards.user_code.host import Host


@dataclass(frozen=True)
class Rewards:
    models: Sequence[LoadedRewardModel]
    functions: Sequence[RewardFunction | MetricReward]
    weights: Sequence[float]

    @property
    def all(self) -> list[Reward]:
        return [*self.models, *self.functions]

    @property
    def labels(self) -> list[str]:
        """Names each source for the log, by its function or by the last part of its path."""
        names = [Path(model.name).name for model in self.models]
        names += [label_of(function.name) for function in self.functions]
        return [
            name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)
        ]

    @property
    def score_stats(self) -> MeanStd | None:
        """Returns the scores' mean and deviation, which are known if the reward is one model's own score."""
        return self.models[0].score_stats if self.models and self.weights == [1] else None

    def total(self, completion: Completion, scores: Sequence[float | None]) -> float:
        """Weighs one completion's scores. At least one must apply to it."""
        applying = [pair for pair in zip(self.all, scores, strict=True) if pair[1] is not None]
        for reward, score in applying or [(self.all[0], None)]:
            require_finite(reward, score, completion)
        return sum(weight * (score or 0.0) for weight, score in zip(self.weights, scores, strict=True))

    def __str__(self) -> str:
        names = [
            *(f"{model.name}, {model.description}" for model in self.models),
            *(function.name for function in self.functions),
        ]
        weighted = zip(self.weights, names, strict=True)
        return "\nplus ".join(name if weight == 1 else f"{weight:g} x {name}" for weight, name in weighted)


def require_finite(reward: Reward, score: float | None, completion: Completion) -> None:
    if score is None or not math.isfinite(score):
        raise RewardError(
            f"The reward from {reward.name} is {score}, not a finite number, for the completion "
            f"{completion.text!r} of record {completion.prompt.index + 1}."
        )


class RewardSources:
    """These are opened before any weights are loaded, so that a wrong reward is refused at once."""

    def __init__(
        self,
        options: RewardConfig,
        policy: ModelSource,
        preprocessor: ChatPreprocessor,
        host: Host | None = None,
        of_environment: RewardFunction | None = None,
    ) -> None:
        """An environment's own reward comes last, and has the weight 1."""
        check_device("reward_model_device", options.reward_model_device)
        self._device, bits = options.reward_model_device, options.reward_model_quantization_bit
        self.models: list[RewardModel | Classifier] = []
        for name in options.reward_model:
            source = open_other(name, policy.options, bits, causal=False)
            chat = own_format(source.tokenizer, preprocessor.config)
            separator = "" if preprocessor.renderer.is_plain else "\n\n"
            self.models.append(as_reward_model(name, source, chat, options, separator))
        refuse_idle_label(self.models, options)
        host, reader = host or Host(options.reward_function), ResponseReader(preprocessor.renderer)
        self.functions: list[RewardFunction | MetricReward] = [
            MetricReward(METRICS[spec](options, reader))
            if is_built_in(spec)
            else RewardFunction(spec, host, options.reward_timeout)
            for spec in options.reward_function
        ]
        names = [source.name for source in self.models] + [source.name for source in self.functions]
        self.weights = options.reward_weights or [1.0] * len(names)
        if options.reward_weights and not names:
            raise UsageError("--reward_weights has no effect without a reward.")
        if len(self.weights) != len(names):
            raise UsageError(f"--reward_weights needs one number for each of: {', '.join(names)}.")
        if of_environment:
            self.functions, self.weights = [*self.functions, of_environment], [*self.weights, 1.0]

    def encoder(
        self,
        preprocessor: ChatPreprocessor,
        limit: int,
        passed: tuple[str, ...] | None,
        kind: Callable[..., PromptEncoder] | None = None,
    ) -> PromptEncoder:
        """Returns the encoder of prompts, which must keep their references if a metric is a reward."""
        metrics = [function.metric for function in self.functions if isinstance(function, MetricReward)]
        if not metrics:
            return (kind or PromptEncoder)(preprocessor, limit, passed)
        options: dict[str, Any] = {"is_optional": False}
        if any(metric.name == "tool_call" for metric in metrics):
            options["asks_for_calls"] = True
        # Another reward may score the records whose references no metric suits.
        if not kind and len(metrics) == len(self.weights):
            options["check"] = ReferenceCheck(metrics)
        return (kind or QuestionEncoder)(preprocessor, limit, passed, **options)

    def load(self, placement: Placement, policy: Policy | None = None) -> Rewards:
        """A reward model may share the weights of a `policy` that is in this process."""
        placement = placement.moved(self._device)
        return Rewards([model.load(placement, policy) for model in self.models], self.functions, self.weights)


def columns_read_by(functions: Sequence[RewardFunction | MetricReward]) -> tuple[str, ...] | None:
    """Lists the keywords that the functions take, or returns None if one takes all."""
    keywords = [function.keywords for function in functions]
    return None if None in keywords else tuple(name for names in keywords for name in names or ())


def as_reward_model(
    name: str, source: ModelSource, chat: ChatConfig, options: RewardOptions, separator: str = "\n\n"
) -> RewardModel | Classifier:
    if source.is_reward_model:
        return RewardModel(name, source, chat)
    if source.is_classifier:
        return Classifier(name, source, chat, options, separator)
    raise UsageError(
        f"--reward_model {name} has no reward head. It must be a run of --stage rm, "
        "a model with a value head, or a sequence-classification model."
    )


def refuse_idle_label(models: Sequence[RewardModel | Classifier], options: RewardOptions) -> None:
    takes_label = any(
        isinstance(model, Classifier) and (model.has_classes or len(models) == 1) for model in models
    )
    if options.reward_label is not None and models and not takes_label:
        raise UsageError(f"--reward_label has no effect: {models[0].name} gives one score.")
