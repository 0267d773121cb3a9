"""The first half of a run: all that can be known, and can fail, before the weights are loaded."""

import itertools
import logging
import math
import statistics
from dataclasses import dataclass

from transformers import TrainingArguments

from llmtune.config.options import Config
from llmtune.data.batches import pack
from llmtune.data.examples import Example, shared_length, to_examples
from llmtune.data.splits import Splits, prepare_splits
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource, open_model
from llmtune.plurals import counted
from llmtune.runs import samples
from llmtune.runs.plot import require_plotting
from llmtune.training.arguments import data_seed
from llmtune.training.budget import Memory
from llmtune.training.events import Events
from llmtune.training.launch import Launch
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)

_EXAMPLES_COMPARED = 16


@dataclass(frozen=True)
class Plan:
    launch: Launch
    source: ModelSource
    stage: Stage
    data: Splits

    @property
    def config(self) -> Config:
        return self.launch.config

    @property
    def args(self) -> TrainingArguments:
        return self.launch.args

    @property
    def longest(self) -> int:
        """Tokens in the longest sequence that can be trained on."""
        longest = self.stage.cutoff_len if self.data.stream else self.data.longest
        return longest + self.stage.generated_tokens

    @property
    def undivided(self) -> int:
        """Tokens in the most that must go into one row, such as a pair with its prompt once."""
        if self.stage.generated_tokens:
            return self.longest
        parts = self.stage.divide(self.largest_example())
        return max(self.longest, *(pack(part.sequences).input_ids.numel() for part in parts))

    @property
    def shared(self) -> int:
        """Tokens in the prefix that a sequence typically has in common with another of its step."""
        data = self.data.train
        spread = range(0, len(data), math.ceil(len(data) / _EXAMPLES_COMPARED))
        starts = sorted([data[place]["ids"][0] for place in spread] * self.stage.completions_per_prompt)
        return statistics.median_high([*itertools.starmap(shared_length, itertools.pairwise(starts))] or [0])

    @property
    def asked_checkpointing(self) -> bool | None:
        is_prefix = self.config.finetuning_type == "prefix"
        return False if is_prefix else self.launch.flags.get("activation_checkpointing")

    def fit(self, memory: Memory) -> tuple[int, int]:
        """Returns the token budget, and how many layers recompute their activations."""
        asked, undivided = self.asked_checkpointing, self.undivided
        tokens, checkpointing = memory.choose(asked, self.shared, undivided)
        tokens = self.config.micro_batch_tokens or tokens
        if checkpointing and not asked:
            return tokens, memory.layers_to_checkpoint(max(tokens, undivided))
        return tokens, memory.layers if checkpointing else 0

    @property
    def step_size(self) -> int:
        return self.args.per_device_train_batch_size * self.args.world_size

    @property
    def steps(self) -> int:
        args = self.args
        per_epoch = self.stage.pace.steps(len(self.data.train), self.step_size, args.dataloader_drop_last)
        if not per_epoch and not self.data.stream:
            raise UsageError("--dataloader_drop_last would drop every example: they do not fill one batch.")
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)

    def facts(self) -> dict[str, str]:
        name = self.config.model_name_or_path
        facts = {
            "model": name if isinstance(name, str) else f"{type(name).__name__} in memory",
            **self.source.facts(),
            **self.stage.facts,
        }
        facts["data"] = "\n".join(report.summary() for report in self.data.train_reports)
        if self.data.stream:
            facts["data"] = f"streamed; so far:\n{facts['data']}"
        held_out = len(next(iter(self.data.evaluation.values()))) if self.config.val_size else 0
        evaluation = [f"{counted(held_out, 'example')} of that data, held out"] * bool(held_out)
        if evaluation := evaluation + [report.summary() for report in self.data.eval_reports]:
            facts["evaluation"] = "\n".join(evaluation)
        schedule = f"{counted(self.steps, 'step')} of {counted(self.step_size, 'example')}"
        schedule += f", learning rate {self.args.learning_rate:g}"
        if self.stage.generated_tokens:
            pace = self.stage.pace
            answers = pace.batches * self.step_size * self.stage.completions_per_prompt
            schedule += (
                f"; a rollout of {counted(answers, 'answer')} feeds {counted(pace.steps_per_draw, 'step')}"
            )
        return facts | {"schedule": schedule}

    def largest_example(self) -> Example:
        data = self.data.train
        return to_examples([data[int(data.with_format("numpy")["length"][:].argmax())]])[0]

    def first_examples(self) -> list[Example]:
        return to_examples(self.data.train.select(range(min(samples.SHOWN, len(self.data.train)))).to_list())


def make_plan(stage_type: type[Stage], launch: Launch, events: Events) -> Plan:
    config, args = launch.config, launch.args
    events.status("loading")
    if config.plot_loss:
        require_plotting()
    source = open_model(config)
    stage = stage_type(config, source)
    for flag, each in stage.sources.items():
        if launch.zero.get("stage") == 3 and each.is_quantized:
            raise UsageError(f"--{flag} is quantized, and ZeRO-3 cannot shard quantized weights. Use zero2.")
    if config.rope_scaling == "dynamic":
        logger.warning(
            "Dynamic RoPE scaling follows the longest sequence of a row, so batching changes the result. "
            "It is meant for inference; linear or yarn suit training."
        )
    events.status("preparing data")
    data = prepare_splits(config, stage.encoder, source.tokenizer, data_seed(args), launch.began)
    return Plan(launch, source, stage, data)
