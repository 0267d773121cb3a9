"""Defines what a stage is: how records become examples, and which objective trains which models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, ClassVar, TypeVar

from torch import nn

from llmtune.core.config.data_options import ChatConfig, DataConfig
from llmtune.core.config.stage_options import GenerationOptions
from llmtune.data.chat.preprocessing import ChatPreprocessor, open_preprocessor
from llmtune.data.encoders.contexts import ContextEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.wrapper import Scorer
from llmtune.training.loss import Objective
from llmtune.training.monitor.alerts import Sign
from llmtune.training.rates import SUPERVISED, Rate, size_of
from llmtune.training.schedule import RolloutSchedule

Generating = TypeVar("Generating", bound=GenerationOptions)

_TOKENS_WITH_REASONING = 4096


@dataclass(frozen=True)
class Context:
    """Holds what is known of a run before its weights are loaded."""

    stage: str
    source: ModelSource
    method: Method
    data: DataConfig
    cutoff_len: int
    positions: int | None  # that the model has for text
    first_day: date  # of the run

    def open_preprocessor(
        self, config: ChatConfig, first_record: Mapping[str, Any] | None = None
    ) -> ChatPreprocessor:
        return open_preprocessor(
            self.source.tokenizer, self.source.stops, config, first_record, self.first_day, self.source.images
        )

    def with_contexts(self, encoder: Encoder, for_teacher: bool = False) -> Encoder:
        """Takes the context out of each chat, if the tuning method reads it apart."""
        return ContextEncoder(encoder, self.method.contexts, for_teacher) if self.method.contexts else encoder

    def with_new_tokens(
        self, config: Generating, preprocessor: ChatPreprocessor, positions: int | None
    ) -> Generating:
        """Fits the default of `--max_new_tokens` to the model. The prompt keeps half of its positions."""
        if "max_new_tokens" in config.model_fields_set:
            return config
        style, options = preprocessor.renderer.reasoning({}), preprocessor.config.chat_template_kwargs
        reasons = (style.is_opened or style.field) and options.get("enable_thinking") is not False
        wanted = _TOKENS_WITH_REASONING if reasons else config.max_new_tokens
        return config.replace(max_new_tokens=min(wanted, positions // 2) if positions else wanted)

    def require_policy(self) -> None:
        if self.source.gives_scores:
            raise UsageError(
                f"The model is a reward model, which --stage {self.stage} cannot tune. Give the "
                f"policy as the model; ppo and grpo take this one as --reward_model.{self.source.if_a_policy}"
            )


@dataclass(frozen=True)
class Setup:
    """Holds what a stage gives the loop."""

    objective: Objective[Any]
    scorer: Scorer  # the model to train
    frozen: Sequence[nn.Module] = ()  # the other models that the objective runs
    facts: Mapping[str, str] = field(default_factory=dict)  # for the summary and the model card
    learning_rates: Mapping[nn.Module, float] = field(default_factory=dict)  # of modules that have their own


class Stage(ABC):
    """A stage is built before any weights are loaded, so its constructor is the place to refuse settings.

    It must set `encoder` and define `setup`. The other attributes suit a fixed data set as they are.
    """

    metric_names: ClassVar[tuple[str, ...]] = ("loss",)  # of an evaluation; the first picks the best model
    rates: ClassVar[Mapping[str, Rate]] = SUPERVISED  # the default learning rate of each tuning method
    balances_router: ClassVar = False  # by default, a router that is trained gets its model's balancing loss
    gives_scores: ClassVar = False  # the result is a reward model

    encoder: Encoder
    preprocessor: ChatPreprocessor | None = None  # if the stage renders chats
    headline: tuple[str, ...] = ("loss",)  # the metrics that the progress bar shows
    signs: Sequence[Sign] = ()  # of trouble, which the run warns of
    schedule = RolloutSchedule()
    facts: Mapping[str, str] = {}  # for the summary and the model card
    # These let `llmtune check` work out the memory, and a resumed run recognise its models.
    companions: Sequence[tuple[str, ModelSource]] = ()  # the other models that it reads, each with its flag
    copies_policy = False  # as a frozen reference
    trained_models = 1

    def __init__(self, config: Any, context: Context) -> None:
        self.config, self.context = config, context

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        """Returns the stage's defaults for the flags of `TrainingArguments`."""
        return {}

    def learning_rate(self) -> float:
        """Returns the default for this tuning method and this model's size."""
        tuning = self.context.method.config
        kind = "projected" if tuning.prefix_projection else tuning.finetuning_type
        return self.rates["lora" if kind == "oft" else kind].at(size_of(self.context.source.config))

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        """Returns the `metric_names`, for a stage in which they depend on the settings."""
        return cls.metric_names

    def rehearse(self, example: Any) -> dict[str, str]:
        """Tries any code of the user's on an example, for `llmtune check`, and describes the result."""
        return {}

    @abstractmethod
    def setup(self, policy: Policy) -> Setup:
        """Loads any other models, and builds the objective."""
