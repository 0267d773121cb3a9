"""The contract between a stage and the trainer."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import datasets
from torch import Tensor, nn
from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.chat.rendering import ChatRenderer, prints_date
from llmtune.data.chat.shaping import Shaper
from llmtune.data.chat.templates import apply_template_options
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example
from llmtune.distributed import ranks
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.tuning import TemplateTokens, Tuning
from llmtune.models.scorer import Scorer, Scores
from llmtune.runs.directory import unfinished_settings
from llmtune.training.runtime import Runtime
from llmtune.training.steps import RolloutSchedule


class Loss(NamedTuple):
    """Sums over a row, never means: only the trainer knows the count over the whole step."""

    total: Tensor
    tallies: dict[str, Tensor]  # metric -> its sum over the row's units


class Stage(ABC):
    """What differs between stages: how rows become examples, and what their loss is.

    A stage is built before any weights are loaded, so its constructor is the place to refuse bad settings.
    It must set `encoder` and define the abstract methods. The other hooks suit a stage that learns from a
    fixed data set as they are.
    """

    metric_names: ClassVar[tuple[str, ...]]  # what `evaluate` gives; the first picks the best model
    # The default learning rate of each method; "projected" is a prefix behind a network.
    rates: ClassVar = {"lora": 2e-4, "full": 2e-5, "freeze": 1e-4, "prefix": 1e-2, "projected": 2e-4}
    headline: tuple[str, ...] = ("loss",)  # what the progress bar shows

    encoder: Encoder
    runtime: Runtime  # set before training
    template_tokens: TemplateTokens | None = None
    closing: Sequence[int] = ()  # the tokens up to a reward model's score, where its template writes none
    pace = RolloutSchedule()
    generated_tokens = 0  # the most that a sequence grows by before it is trained
    completions_per_prompt = 1
    copies_policy = False  # as a frozen reference
    stop_reason: str | None = None  # ends the run after this step

    def __init__(self, config: Config, source: ModelSource) -> None:
        self.config, self.source = config, source
        self.tuning = Tuning(source, config)
        self.positions = source.positions and source.positions - self.tuning.prefix_length  # for the text
        self.cutoff_len = source.cutoff_len(config.cutoff_len, taken=self.tuning.prefix_length)
        self.sources = {"model_name_or_path": source}  # every model that the run reads, by its flag
        self.facts: dict[str, str] = {}  # choices to show in the summary and the model card

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        """Of the Trainer's flags."""
        return {
            "learning_rate": cls.rates["projected" if config.prefix_projection else config.finetuning_type]
        }

    @classmethod
    def evaluated(cls, config: Config) -> tuple[str, ...]:
        """The `metric_names`, for a stage in which they depend on the settings."""
        return cls.metric_names

    def use_template(self, first_row: Mapping[str, Any] | None = None) -> Shaper:
        config, tokenizer = self.config, self.source.tokenizer
        template = apply_template_options(tokenizer, config, first_row)
        if prints_date(tokenizer):
            config.template_date = config.template_date or _first_day(config.output_dir)
            template += f", dated {config.template_date}"
        renderer = ChatRenderer(
            tokenizer, self.source.stops, config.split_special_tokens, config.template_date
        )
        self.template_tokens = TemplateTokens(renderer.end_id, renderer.control_ids())
        self.facts["template"] = f"{template}; answers end in {tokenizer.decode([renderer.end_id])}"
        return Shaper(renderer, config)

    def require_policy(self) -> None:
        if self.source.stage == "rm":
            raise UsageError(
                f"The model is a reward model, which --stage {self.config.stage} cannot tune. Give the "
                "policy as the model; ppo and grpo take this one as --reward_model."
            )

    @abstractmethod
    def units(self, example: Example) -> int:
        """What the loss is a mean over: this example's tokens, say, or its pairs."""

    @abstractmethod
    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss: ...

    @abstractmethod
    def next_command(self, run: str) -> list[str]:
        """The arguments of the command that usually follows."""

    def divide(self, example: Example) -> list[Example]:
        """The parts that may go into different rows. A loss that compares sequences keeps them together."""
        return [example]

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """What to report, given the means of the loss and of each tally."""
        return dict(means)

    def equip(self, scorer: Scorer) -> list[nn.Module]:
        """Adds to the scorer whatever else is trained. Loads and returns any frozen models."""
        return []

    def learning_rates(self) -> dict[nn.Module, float]:
        """The modules that have a rate of their own."""
        return {}

    def prepare(self, examples: list[Example]) -> list[Example]:
        """Adds to a whole batch what the loss needs beside the model's scores: a frozen model's, say."""
        return examples

    def step_examples(self, drawn: list[Example], step_of_draw: int, state: TrainerState) -> list[Example]:
        """What this step trains on, the same on every rank. An online stage generates it from `drawn`."""
        return self.prepare(drawn)

    def after_step(self, means: Mapping[str, float]) -> dict[str, float]:
        """Sees the step's means over all ranks, and returns any further figures to log."""
        return {}

    def observe(self, scores: Scores, examples: Sequence[Example], held_out_at: int | None = None) -> None:  # noqa: B027
        """Sees this rank's rows after each step, and each held-out example at each evaluation."""

    def distributions(self) -> dict[str, dict[str, list[float]]]:
        """Histograms for the report: under each title, the values of each kind."""
        return {}

    def evaluate(self, batches: Iterable[list[Example]], state: TrainerState) -> dict[str, float]:
        runtime, sums = self.runtime, defaultdict[str, float](float)
        for batch in batches:
            parts = [part for example in self.prepare(batch) for part in self.divide(example)]
            scored = runtime.spread(lambda own: runtime.scorer.infer(own, runtime.budget), parts)
            for scores, part in zip(scored, parts, strict=True):
                self.observe(scores, [part], held_out_at=state.global_step)
                for name, value in self.tally(self.loss(scores, [part]), [part]).items():
                    sums[name] += value.item()
        return self.metrics(means_of(sums))

    def tally(self, loss: Loss, examples: Sequence[Example]) -> dict[str, Tensor]:
        units = loss.total.new_full((), sum(map(self.units, examples)))  # avoids a host sync
        return {"units": units, "loss": loss.total, **loss.tallies}

    def finish(
        self, train: datasets.Dataset, state: TrainerState, metrics: Mapping[str, float]
    ) -> dict[str, float]:
        """Runs on the final weights before they are saved, and returns any further results."""
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON, besides weights and optimizer."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027 (most stages have no state)
        """Takes back what `state` gave."""


def means_of(sums: Mapping[str, float]) -> dict[str, float]:
    return {name: total / sums["units"] for name, total in sums.items() if name != "units"}


def _first_day(output_dir: str | None) -> date:
    """Of the run that is being resumed, if there is one, whose prompts must stay as they were."""
    began = unfinished_settings(Path(output_dir)).get("template_date") if output_dir else None
    return ranks.gather(lambda: began or date.today())[0]
