"""Works out all that can be known of a run, and can fail, before the weights are loaded."""

import itertools
import logging
import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import TrainingArguments

from llmtune.core import collector
from llmtune.core.config.options import Config
from llmtune.core.config.stage_options import PtOptions
from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST
from llmtune.core.text import counted
from llmtune.data.batches import pack
from llmtune.data.chat.instructions import INSTRUCTIONS, instructions_of
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example, from_row, shared_length, to_examples
from llmtune.data.images.reader import ImageReader
from llmtune.data.mixing import Share, shares_of
from llmtune.data.splits import Splits, prepare_splits
from llmtune.errors import UsageError
from llmtune.models.families import quirks_of
from llmtune.models.loading.inheritance import inherit
from llmtune.models.loading.opening import open_model
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.tuning import TemplateTokens, Tuning
from llmtune.runs.report import samples
from llmtune.runs.store import parents
from llmtune.training.defaults import (
    chosen_defaults,
    logging_steps,
    recorded_defaults,
    step_size,
    with_options,
)
from llmtune.training.launch import Launch
from llmtune.training.monitor.events import Events
from llmtune.training.schedule import Steps, data_seed
from llmtune.training.splitting import check_splitting
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)

_EXAMPLES_COMPARED = 16


def make_plan(stage_type: type[Stage], launch: Launch, events: Events) -> "Plan":
    events.status("loading")
    recorded = recorded_defaults(launch.config)
    config, source = _open_model(with_options(launch.config, recorded), stage_type)
    tuning = Tuning(source, config.for_tuning())
    stage = stage_type(config, source, tuning.method)
    encoder = stage.encoder()
    _check_models(stage, encoder, launch)

    events.status("preparing data")
    args, store = launch.args, source.images.store if source.images else None
    for _, other in stage.auxiliary_sources:
        if store and other.images:  # so that what it notes of a stream's images is deleted with them
            other.images.store = store
    data = prepare_splits(config.for_data(), encoder, source.tokenizer, data_seed(args), launch.began, store)
    _check_images(config, source, stage, data)
    if not config.stage_has(PtOptions):
        stage.preprocessor.keep_thinking_on(source.tokenizer, data.train_reports)
    if config.sequence_parallel_size > 1:
        check_splitting(source.config, data.has_images)
    if tokens := config.per_device_train_batch_tokens:
        size = max(round(tokens / data.train.with_format("numpy")["length"][:].mean()), 1)
        launch = launch.with_defaults({"per_device_train_batch_size": size})
    steps = Steps(data, stage.schedule, launch.args, step_size(launch))
    if not steps.per_epoch:
        raise UsageError("--dataloader_drop_last would drop every example: they do not fill one batch.")

    defaults = chosen_defaults(config, stage, steps.total) | recorded
    intervals = {"logging_steps": logging_steps(stage, steps.total)}
    if args.eval_strategy == "steps":  # left out, it would follow `logging_steps`
        intervals["eval_steps"] = args.eval_steps
    launch = launch.with_defaults(defaults | intervals)
    _check_patience(config, launch.args, steps)
    return Plan(config, launch, source, tuning, stage, data, steps, defaults)


def _steps_between_evaluations(args: TrainingArguments, steps: Steps) -> int:
    interval = args.eval_steps if args.eval_strategy == "steps" else steps.per_epoch
    return math.ceil(steps.total * interval if interval < 1 else interval)


def _check_patience(config: Config, args: TrainingArguments, steps: Steps) -> None:
    if not (patience := config.early_stopping_steps):
        return
    if (evaluations := math.ceil(steps.total / _steps_between_evaluations(args, steps))) <= patience + 1:
        logger.warning(
            "The run has only %s, too few for --early_stopping_steps %d to end it. Lower --eval_steps.",
            counted(evaluations, "evaluation"),
            patience,
        )


def _open_model(config: Config, stage_type: type[Stage]) -> tuple[Config, ModelSource]:
    """Also returns the config with what the model brings. Nothing changes the config after this."""
    if resumed := config.resumed_run():
        config = config.replace(**parents.stand_ins(dict(config), resumed, not config.overwrite_output_dir))
    with collector.paused():
        source = open_model(config.for_loader(has_value_head=stage_type.gives_scores))
    return _inherit(config, source), source


def _check_models(stage: Stage, encoder: Encoder, launch: Launch) -> None:
    config = stage.config
    if config.train_on_prompt or config.stage_has(PtOptions):
        quirks_of(stage.source.config).check_loss_on_prompts()
    stage.method.check_encoder(encoder)
    for flag, source in [("model_name_or_path", stage.source), *stage.auxiliary_sources]:
        if launch.zero.get("stage") == 3 and source.is_quantized:
            raise UsageError(f"--{flag} is quantized, and ZeRO-3 cannot shard quantized weights. Use zero2.")
        if source is not stage.source and source.contexts:
            raise UsageError(f"--{flag} is a hypernetwork. Give its export for a --context.")


def _check_images(config: Config, source: ModelSource, stage: Stage, data: Splits) -> None:
    if not data.has_images:
        if config.changed_parts:
            raise UsageError(f"--{config.changed_parts[0]} has no effect: the data has no images.")
        if source.images and data.stream:  # the model is not set up for any
            source.images.refusal = "the first --buffer_size records have no image. Put one among them."
        return
    unfit = {
        f"--finetuning_type {config.finetuning_type}": not stage.method.takes_images,
        "--shift_attn": config.shift_attn,
        "--rollout_engine vllm": config.rollout_engine == "vllm",
        **{
            f"a --{flag} that reads only text": True
            for flag, other in stage.auxiliary_sources
            if not other.images
        },
    }
    if name := next((name for name, applies in unfit.items() if applies), None):
        raise UsageError(f"The data has images, which cannot go with {name}.")


def _inherit(config: Config, source: ModelSource) -> Config:
    """A resumed run takes from its model only the settings that it began with."""
    names = set(config.in_effect())
    if resumed := source.options.resumed_run:
        began = {name for name, value in read_settings(resumed / MANIFEST).items() if value}
        for name in sorted(instructions_of(source.tokenizer).keys() & names - began):
            if getattr(config, name) is None:
                logger.warning("%s began without its model's --%s, and so goes on without it.", resumed, name)
        names &= began
    return inherit(config, source, names)


@dataclass(frozen=True)
class Plan:
    config: Config
    launch: Launch
    source: ModelSource
    tuning: Tuning
    stage: Stage
    data: Splits
    steps: Steps
    defaults: dict[str, Any]  # that were chosen for this run, and that its checkpoints record

    @property
    def args(self) -> TrainingArguments:
        return self.launch.args

    @property
    def preprocessor(self) -> ChatPreprocessor | None:
        return None if self.config.stage_has(PtOptions) else self.stage.preprocessor

    @property
    def chosen(self) -> dict[str, Any]:
        """Returns the options whose values the run has settled for itself."""
        chosen = {"cutoff_len": self.stage.cutoff_len, **self.stage.chosen}
        if self.preprocessor:
            settled = ("template_date", "chat_template_kwargs", *INSTRUCTIONS)
            chosen |= {name: getattr(self.preprocessor.config, name) for name in settled}
        return chosen

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.in_effect() | self.chosen

    def close(self) -> None:
        self.stage.close()
        if self.data.stream:
            self.data.stream.close()

    @property
    def sources(self) -> list[tuple[str, ModelSource]]:
        """Lists every model that the run reads, each with its flag."""
        return [("model_name_or_path", self.source), *self.stage.auxiliary_sources]

    @property
    def images(self) -> ImageReader | None:
        """Returns the model's reader of images, if the data has any."""
        return self.source.images if self.data.has_images else None

    @property
    def template_tokens(self) -> TemplateTokens | None:
        renderer = self.preprocessor.renderer if self.preprocessor else None
        return TemplateTokens(renderer.end_id, renderer.control_ids()) if renderer else None

    @property
    def max_steps(self) -> int:
        return self.steps.total

    @property
    def longest(self) -> int:
        """Counts the tokens of the longest sequence that can be trained on."""
        longest = self.stage.cutoff_len if self.data.stream else self.data.longest
        return longest + self.stage.schedule.new_tokens

    @property
    def requested_checkpointing(self) -> bool | None:
        """Returns None if the choice is llmtune's."""
        if self.tuning.method.prefix_length:
            return False
        return self.launch.flags.get("activation_checkpointing", self.config.activation_offloading or None)

    def on_processes(self, count: int) -> "Plan":
        """Returns the plan for that many processes, each of which takes as many examples as before."""
        launch = replace(self.launch, config=self.launch.config.replace(num_processes=count))
        size = self.args.per_device_train_batch_size * count
        return replace(self, launch=launch, steps=Steps(self.data, self.stage.schedule, self.args, size))

    @property
    def shares(self) -> list[Share]:
        return shares_of(self.data.supplies, self.steps.examples)

    def summary(self) -> dict[str, str]:
        name, stage, data = self.config.model_name_or_path, self.stage, self.data
        summary = {
            "model": name if isinstance(name, str) else f"{type(name).__name__} in memory",
            **self.source.summary(),
            **(self.preprocessor.summary if self.preprocessor else {}),
            **({"images": str(self.images)} if self.images else {}),
            **stage.summary,
            "data": "\n".join(report.summary() for report in data.train_reports),
        }
        if data.stream:
            summary["data"] = f"streamed; so far:\n{summary['data']}"
        if len(shares := self.shares) > 1:
            tokens = "trained tokens" if any(report.targets for report in data.train_reports) else "tokens"
            heading = ["in the first window:"] if data.stream else []
            summary["mixture"] = "\n".join([*heading, *(share.describe(tokens) for share in shares)])
        evaluation = [report.summary() for report in data.eval_reports]
        if self.config.val_size:
            held_out = next(iter(data.evaluation.values()))
            evaluation.insert(0, f"{counted(len(held_out), 'example')} of that data, held out")
        if evaluation:
            summary["evaluation"] = "\n".join(evaluation)
        summary["schedule"] = (
            f"{counted(self.max_steps, 'step')} of {counted(self.steps.size, 'example')}, "
            f"learning rate {self.args.learning_rate:g}"
        )
        if warmup := self.args.get_warmup_steps(self.max_steps):
            summary["schedule"] += f" after a warm-up of {counted(warmup, 'step')}"
        if (schedule := stage.schedule).new_tokens:
            rollout = counted(schedule.minibatches * self.steps.size * schedule.completions, "completion")
            summary["schedule"] += (
                f"; a rollout of {rollout} feeds {counted(schedule.updates_per_rollout, 'step')}"
            )
            summary["schedule"] += f"; up to {schedule.new_tokens:,} new tokens"
        if patience := self.config.early_stopping_steps:
            interval = counted(_steps_between_evaluations(self.args, self.steps), "step")
            summary["early stopping"] = (
                f"after {counted(patience, 'evaluation')} without a better "
                f"{self.args.metric_for_best_model}, with one every {interval}"
            )
        return summary

    @cached_property
    def largest_example(self) -> Example:
        data = self.data.train
        return from_row(data[int(data.with_format("numpy")["length"][:].argmax())])

    def first_examples(self) -> list[Example]:
        return to_examples(self.data.train.select(range(min(samples.SHOWN, len(self.data.train)))).to_list())

    @cached_property
    def most_example_tokens(self) -> int:
        """Counts the tokens of the largest example, with all of its completions."""
        return max(self.longest * self.stage.schedule.completions, self.largest_example.tokens)

    @cached_property
    def undivided_tokens(self) -> int:
        """Counts the most tokens that must go into one micro-batch, such as a pair with its prompt once."""
        if self.stage.schedule.new_tokens:
            return self.longest
        parts = self.largest_example.parts()
        return max(self.longest, *(pack(part.sequences).input_ids.numel() for part in parts))

    @cached_property
    def shared_tokens(self) -> int:
        """Estimates the prefix that a sequence typically has in common with another of its step."""
        data = self.data.train
        indices = range(0, len(data), math.ceil(len(data) / _EXAMPLES_COMPARED))
        starts = sorted(
            [from_row(data[index]).sequences[0].ids for index in indices] * self.stage.schedule.completions
        )
        return statistics.median_high([*itertools.starmap(shared_length, itertools.pairwise(starts))] or [0])
