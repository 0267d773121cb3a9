"""What stages have in common that learn from the policy's own answers."""

import dataclasses
import logging
import math
import random
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
from torch import nn
from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.splits import first_row
from llmtune.errors import UsageError
from llmtune.models.loading.loader import switch_off_dropout
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scorer
from llmtune.rl import journal
from llmtune.rl.reference import Reference
from llmtune.rl.rollouts import Answer, Rollouts, summarise
from llmtune.training.stage import Stage

logger = logging.getLogger(__name__)


class OnlineStage(Stage):
    """A rollout answers one draw of prompts, and feeds the steps that `pace` gives that draw."""

    metric_names = ("reward", "kl", "entropy", "answer_length", "stop_rate")
    scores_policy = True  # whether a rollout needs the probabilities that its answers were drawn with

    def __init__(self, config: Config, source: ModelSource, no_reference_with: str | None = None) -> None:
        super().__init__(config, source)
        _refuse_noise(config)
        self.require_policy()
        self.generated_tokens = config.max_new_tokens
        room = self.positions - config.max_new_tokens if self.positions else self.cutoff_len
        if room < 1:
            raise UsageError(
                f"--max_new_tokens leaves no room for a prompt in the model's {source.positions} positions."
            )
        shaper = self.use_template(first_row(config, by_line=True))
        self.renderer = shaper.renderer
        self.encoder = PromptEncoder(shaper, min(self.cutoff_len, room))
        reference = Reference.if_needed(config, source, unless=no_reference_with)
        self.headline = ("reward", "kl" if reference else "answer_length")
        self.copies_policy = bool(reference)
        self.rollouts = Rollouts(config, source, self.renderer, reference)
        self.sources |= self.rollouts.sources
        self._examples: list[Example] = []  # of the rollout in use
        self.figures: dict[str, float] = {}  # of that rollout
        self._step = 0

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return super().defaults(config) | {
            "num_train_epochs": 1,
            "per_device_eval_batch_size": config.generation_batch_size,
        }

    @abstractmethod
    def learn_from(self, answers: Sequence[Answer]) -> tuple[list[Example], dict[str, float]]:
        """A rollout's examples, with what the loss needs in their extras, and its figures."""

    def equip(self, scorer: Scorer) -> list[nn.Module]:
        if switch_off_dropout(scorer):
            logger.info("The adapter's dropout is off, so that answers are scored as they were sampled.")
        return self.rollouts.load(scorer, self.facts)

    def units(self, example: Example) -> int:
        return example.targets

    def step_examples(self, drawn: list[Example], step_of_draw: int, state: TrainerState) -> list[Example]:
        args, self._step = self.runtime.args, state.global_step + 1
        if step_of_draw == 0 or not self._examples:
            seeds = random.Random(f"{args.seed} rollout {state.global_step}")
            answers = self._roll_out(drawn, seeds, state, is_training=True)
            self._record(answers, state, "train")
            self._examples, self.figures = self.learn_from(answers)
        batches = math.ceil(len(self._examples) / (args.per_device_train_batch_size * args.world_size))
        order = list(self._examples)
        random.Random(f"{args.seed} pass {state.global_step - step_of_draw % batches}").shuffle(order)
        return order[step_of_draw % batches :: batches]

    def after_step(self, means: Mapping[str, float]) -> dict[str, float]:
        return self.figures

    def give_up_rollout(self) -> None:
        """The draw's remaining steps get new answers."""
        self._examples = []

    def evaluate(self, batches: Iterable[list[Example]], state: TrainerState) -> dict[str, float]:
        """Every evaluation samples with the same noise, so that only the policy differs."""
        seeds = random.Random(f"{self.runtime.args.seed} evaluation")
        answers = [
            answer for batch in batches for answer in self._roll_out(batch, seeds, state, is_training=False)
        ]
        self._record(answers, state, "eval")
        return summarise(answers)

    def finish(
        self, train: datasets.Dataset, state: TrainerState, metrics: Mapping[str, float]
    ) -> dict[str, float]:
        return {f"last_{name}": self.figures[name] for name in self.headline}

    def state(self) -> dict[str, Any]:
        examples = [dataclasses.asdict(example) for example in self._examples]
        return {"step": self._step, "figures": self.figures, "rollout": examples}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._step, self.figures = state["step"], state["figures"]
        self._examples = [
            Example(saved["row"], [TokenSequence(**each) for each in saved["sequences"]], saved["extras"])
            for saved in state["rollout"]
        ]
        if self.runtime.args.should_save:
            journal.rewind(Path(self.runtime.args.output_dir), self._step)

    def next_command(self, run: str) -> list[str]:
        config = self.config
        rewards = {
            "--reward_model": config.reward_model,
            "--reward_function": [each.name for each in self.rollouts.rewards[len(config.reward_model) :]],
            "--reward_weights": [f"{weight:g}" for weight in config.reward_weights],
        }
        flags = [word for flag, values in rewards.items() if values for word in (flag, ",".join(values))]
        return ["--stage", config.stage, "--model_name_or_path", run, *flags, "--dataset", "MORE_PROMPTS"]

    def _roll_out(
        self, prompts: list[Example], seeds: random.Random, state: TrainerState, is_training: bool
    ) -> list[Answer]:
        count = self.completions_per_prompt if is_training else 1
        drawn = [[seeds.getrandbits(63) for _ in range(count)] for _ in prompts]
        return self.rollouts.collect(
            prompts, drawn, self.runtime, state, self.scores_policy or not is_training
        )

    def _record(self, answers: list[Answer], state: TrainerState, split: str) -> None:
        if self.runtime.args.should_save:
            journal.record(Path(self.runtime.args.output_dir), answers, state.global_step, split)


def _refuse_noise(config: Config) -> None:
    noise = {
        "--lora_dropout": config.lora_dropout,
        "--disable_dropout false": not config.disable_dropout,
        "--shift_attn": config.shift_attn,
        "--neftune_noise_alpha": config.trainer.get("neftune_noise_alpha"),
    }
    for flag, is_on in noise.items():
        if is_on:
            raise UsageError(
                f"{flag} cannot go with --stage {config.stage}: answers must be scored as they were sampled."
            )
