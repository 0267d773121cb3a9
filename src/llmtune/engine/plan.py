"""The first half of a run: all that can be known, and can fail, before the weights are loaded."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from llmtune.config.options import Config
from llmtune.data.cache import to_examples
from llmtune.data.splits import Splits, prepare_splits
from llmtune.engine.arguments import build_arguments, resolve_flags
from llmtune.engine.events import Events
from llmtune.engine.stage import Stage
from llmtune.errors import UsageError
from llmtune.models.precision import Precision, choose_precision
from llmtune.models.source import ModelSource, open_model
from llmtune.runs import samples


@dataclass(frozen=True)
class Plan:
    config: Config
    precision: Precision
    flags: dict[str, Any]
    args: TrainingArguments
    source: ModelSource
    stage: Stage
    data: Splits

    @property
    def step_size(self) -> int:
        return self.args.per_device_train_batch_size * self.args.world_size

    @property
    def steps(self) -> int:
        args = self.args
        per_epoch = self.stage.pace.steps(len(self.data.train), self.step_size, args.dataloader_drop_last)
        if not per_epoch:
            raise UsageError("--dataloader_drop_last would drop every example: they do not fill one batch.")
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)

    def facts(self) -> dict[str, str]:
        name = self.config.model_name_or_path
        facts = {
            "model": name if isinstance(name, str) else f"{type(name).__name__} in memory",
            **self.stage.facts,
        }
        facts["data"] = "\n".join(report.summary() for report in self.data.train_reports)
        held_out = len(next(iter(self.data.evaluation.values()))) if self.config.val_size else 0
        evaluation = [f"{held_out:,} of those examples, held out"] * bool(held_out)
        if evaluation := evaluation + [report.summary() for report in self.data.eval_reports]:
            facts["evaluation"] = "\n".join(evaluation)
        schedule = (
            f"{self.steps:,} steps of {self.step_size} examples, learning rate {self.args.learning_rate:g}"
        )
        if self.stage.generated_tokens:
            pace = self.stage.pace
            schedule += f"; a rollout of {pace.batches * self.step_size} feeds {pace.steps_per_draw} steps"
        return facts | {"schedule": schedule}

    def samples(self) -> str:
        first = self.data.train.select(range(min(samples.SHOWN, len(self.data.train))))
        return samples.describe(to_examples(first.to_list()), self.source.tokenizer)


def make_plan(stage_type: type[Stage], config: Config, events: Events) -> Plan:
    precision = choose_precision(config)
    flags = resolve_flags(config, stage_type, precision)
    args = build_arguments(config, flags)
    events.status("loading")
    source = open_model(config)
    stage = stage_type(config, source)
    events.status("preparing data")
    seed = args.seed if args.data_seed is None else args.data_seed
    data = prepare_splits(config, stage.encoder, source.tokenizer, seed)
    return Plan(config, precision, flags, args, source, stage, data)
