"""Defines `llmtune.Stage`: how records become examples, and which loss trains the model on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch import nn

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.config.declaration import Options
from llmtune.data.chat.preprocessing import ChatPreprocessor, open_preprocessor
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.contexts import ContextEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.output import Output
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.store.directory import unfinished_settings
from llmtune.training.loss import Evaluation, Loss, Metrics
from llmtune.training.monitor.alerts import AlertRule
from llmtune.training.rates import SUPERVISED, Rate, layer_weights
from llmtune.training.schedule import EpochData, RolloutSchedule

if TYPE_CHECKING:
    from llmtune.training.trainer import Trainer

_TOKENS_WITH_REASONING = 4096


class Buffer(Protocol):
    """Holds examples that outlast a step, such as a rollout. The trainer logs its metrics, and saves it."""

    metrics: Metrics

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Stage(ABC):
    """A stage defines `loss`. Every other member has a default that suits chats.

    It is built before any weights are loaded, so its constructor is the place to refuse settings. Every rank
    has its own, and calls its methods with the same examples, except for `loss`.
    """

    Config: ClassVar[type[Options]] = Options  # its flags, besides those of the stages that it extends

    metric_names: ClassVar[tuple[str, ...]] = ("loss",)  # of an evaluation; the first picks the best model
    rates: ClassVar[Mapping[str, Rate]] = SUPERVISED  # the default learning rate of each tuning method
    balances_router: ClassVar = False  # by default, a router that is trained gets its model's balancing loss
    gives_scores: ClassVar = False  # the result is a reward model

    progress_metrics: Sequence[str] = ("loss",)  # that the progress bar shows
    alert_rules: Sequence[AlertRule] = ()
    schedule = RolloutSchedule()
    buffer: Buffer | None = None
    stop_reason: str | None = None  # ends the run after this step
    looks_ahead = False
    # These let `llmtune check` work out the memory.
    copies_policy = False  # as a frozen reference
    trained_models = 1

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        """`config` has llmtune's options and those of `Config`. `trainer.args` has transformers'."""
        self.config, self.source, self.method = config, source, method
        self.cutoff_len = source.cutoff_len(config.cutoff_len, method.prefix_length)
        self.positions = source.positions and source.positions - method.prefix_length  # for text
        self.summary: dict[str, str] = {}  # lines for the terminal and the model card
        self.chosen: dict[str, Any] = {}  # defaults that it fitted to the model, which a resumed run keeps
        self.auxiliary_sources: list[tuple[str, ModelSource]] = []  # other models to load, with their flags
        self.auxiliary_models: list[nn.Module] = []  # the frozen ones, once `setup` has loaded them
        self.learning_rates: dict[nn.Module, float] = {}  # of modules that have their own

    def encoder(self) -> Encoder:
        """Returns what turns each record into an example."""
        return self.with_contexts(
            ChatEncoder(self.preprocessor, self.cutoff_len, self.config.train_on_prompt)
        )

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        """Loads any other models, and returns the one to train."""
        return model

    def batches(self, data: EpochData, trainer: "Trainer") -> Iterator[Sequence[Any]]:
        """Yields the examples of each step of an epoch.

        A resumed run calls this anew with the item of `data` that was in use, and skips the batches that it
        has trained on.
        """
        for examples in data:
            yield self.prepare(examples, trainer)

    def prepare(self, examples: list[Any], trainer: "Trainer") -> Sequence[Any]:
        """Adds what the loss needs to a batch, in training and evaluation, such as a reference's output."""
        return examples

    def count(self, example: Any) -> int:
        """Counts what the loss is a mean over: this example's targets, say, or its pairs."""
        return example.targets

    @abstractmethod
    def loss(self, output: Output, examples: Sequence[Any]) -> Loss:
        """Returns sums over one micro-batch, which the trainer divides by the count of the whole batch."""

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        """Returns what to log, given the means of the loss and of its metrics."""
        return dict(means)

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        """Sees the step's means over all ranks, and returns any further metrics to log."""
        return {}

    def look_ahead(self, examples: list[Any], trainer: "Trainer") -> None:
        """With `looks_ahead`, sees an item of the data one step early, unless it starts an epoch."""

    def evaluate(self, batches: Iterable[list[Any]], trainer: "Trainer") -> Evaluation:
        return trainer.evaluate_loss(self.prepare(batch, trainer) for batch in batches)

    def finish(self, metrics: Mapping[str, float], trainer: "Trainer") -> Metrics:
        """Runs on the final weights before they are saved, and returns any further results."""
        return {}

    def close(self) -> None:
        """Frees what it holds outside this process, however the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold of the stage. Each value is a tensor or JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned. Tensors come on the CPU."""

    def dry_run(self, example: Any) -> dict[str, str]:
        """Tries any code of the user's on an example, for `llmtune check`, and describes the result."""
        return {}

    def next_stage(self, run: str) -> list[str]:
        """Returns the flags of the run that usually follows. Words in capitals are the user's to fill in."""
        return ["--stage", self.config.stage, "--model_name_or_path", run, "--dataset", "MORE_DATA"]

    @classmethod
    def check_settings(cls, config: Any) -> None:
        """Refuses what is wrong for any model, before one is looked for."""

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        """Returns the stage's defaults for the flags of `TrainingArguments`."""
        return {}

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        """Returns the `metric_names`, for a stage in which they depend on the settings."""
        return cls.metric_names

    def learning_rate(self) -> float:
        """Returns the default for this tuning method and this model's size."""
        kind = "projected" if self.config.prefix_projection else self.config.finetuning_type
        return self.rates["lora" if kind == "oft" else kind].at(layer_weights(self.source.config))

    @cached_property
    def preprocessor(self) -> ChatPreprocessor:
        """Renders chats with the run's template and system prompt."""
        return self.open_preprocessor()

    def open_preprocessor(
        self, first_record: Mapping[str, Any] | None = None, **changes: Any
    ) -> ChatPreprocessor:
        """If the model has no template, a `first_record` of plain text chooses the plain one."""
        source, chat = self.source, self.config.part(ChatConfig, **changes)
        return open_preprocessor(
            source.tokenizer, source.stops, chat, first_record, self.first_day, source.images
        )

    @cached_property
    def first_day(self) -> date:
        """Returns today, or the first day of the run that is resumed, whose prompts must stay the same."""
        output_dir = self.config.output_dir
        began = unfinished_settings(Path(output_dir)).get("template_date") if output_dir else None
        return mesh.gather(lambda: began or date.today())[0]

    def with_contexts(self, encoder: Encoder, for_teacher: bool = False) -> Encoder:
        """Takes the context out of each chat, if the tuning method reads it apart."""
        return ContextEncoder(encoder, self.method.contexts, for_teacher) if self.method.contexts else encoder

    def choose_new_tokens(self, positions: int | None) -> int:
        """Returns `--max_new_tokens`, or a default that leaves the prompt half of the positions."""
        tokens = self.config.max_new_tokens
        if "max_new_tokens" not in self.config.model_fields_set:
            style = self.preprocessor.renderer.reasoning
            if style.is_native and not (style.switch and style.switch.choice({}) is False):
                tokens = _TOKENS_WITH_REASONING
            tokens = self.chosen["max_new_tokens"] = min(tokens, positions // 2) if positions else tokens
        return tokens

    def require_policy(self) -> None:
        if self.source.gives_scores:
            raise UsageError(
                f"The model is a reward model, which --stage {self.config.stage} cannot tune. Give the "
                f"policy as the model, and this one as --reward_model.{self.source.if_a_policy}"
            )
