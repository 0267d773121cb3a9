"""Holds what the stages that learn from the policy's own completions share."""

import logging
import math
import random
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerState

from llmtune.core.config.stage_options import OnlineConfig
from llmtune.core.file_names import ROLLOUTS
from llmtune.data.chat.samples import COMPLETION, QUESTION
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.formats.layouts import Chat
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.generation.completion import Completion
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.loader import switch_off_dropout
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.metrics.built_in import METRICS, is_built_in
from llmtune.rewards.user_code.host import Host
from llmtune.rewards.weighted import RewardSources, columns_read_by, require_finite
from llmtune.rl.alerts import FAILING_TOOLS, OF_ROLLOUTS, UNFINISHED, of_servers
from llmtune.rl.episodes import Episodes
from llmtune.rl.reference import ReferenceModel
from llmtune.rl.rollouts import RolloutSampler, ScoredCompletion, summarise
from llmtune.rl.toolbox import Toolbox
from llmtune.rl.trajectories import Group, RolloutBuffer, joined
from llmtune.rl.vllm_sampler import VllmSampler
from llmtune.runs.store import logs
from llmtune.training.loss import Evaluation, Metrics
from llmtune.training.monitor.alerts import AlertRule
from llmtune.training.monitor.next_commands import reward_flags, tool_flags
from llmtune.training.rates import REINFORCEMENT
from llmtune.training.schedule import EpochData, RolloutSchedule
from llmtune.training.stage import Stage
from llmtune.training.trainer import Trainer

__all__ = ["Group", "OnlineStage", "joined", "summarise"]  # all that an algorithm needs

logger = logging.getLogger(__name__)

_SAMPLES_LOGGED = 4  # of each rollout
_EVALUATED_AT_ONCE = 256  # prompts, which the generator divides into batches that fit
_STAND_IN = "This is a sample completion."


class OnlineStage(Stage):
    """A subclass defines `make_experience`, which turns rewarded samples into trajectories, and `loss`.

    It may set `schedule` in its constructor, for several completions of a prompt or updates on a rollout.
    """

    Config = OnlineConfig
    metric_names = ("reward", "kl", "entropy", "completion_length", "stop_rate")
    rates = REINFORCEMENT
    alert_rules: Sequence[AlertRule] = OF_ROLLOUTS
    with_logprobs = True  # a sample comes with the log-probabilities that its tokens were drawn with

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self.require_policy()
        self.preprocessor = self.open_preprocessor(first_record(config.for_data(), by_line=True))
        self.renderer = self.preprocessor.renderer
        self.schedule = RolloutSchedule(new_tokens=self.choose_new_tokens(self.positions))
        room = self.positions and self.positions - self.schedule.new_tokens
        if room is not None and room < 1:
            raise UsageError(
                f"--max_new_tokens leaves no room for a prompt in the model's {source.positions} positions."
            )
        self._longest_prompt = min(self.cutoff_len, room or self.cutoff_len)
        self.buffer: RolloutBuffer = RolloutBuffer()

        self._reference = ReferenceModel.if_needed(self, unless=self.needs_no_reference())
        self.progress_metrics = ("reward", "kl" if self._reference else "completion_length")
        self.alert_rules = [*self.alert_rules, *([] if self.renderer.is_plain else [UNFINISHED])]
        self._open_rewards_and_tools(room)
        self._servers: VllmSampler | None = None
        if config.rollout_engine == "vllm":
            self._servers = VllmSampler(
                config, source, self.renderer, self._longest_prompt, self.schedule.new_tokens
            )
            self.alert_rules = [*self.alert_rules, of_servers(self._servers.max_logp_difference)]
            self.summary["rollouts"], self.looks_ahead = str(self._servers), config.overlap_rollouts

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        batch_size = config.generation_batch_size or _EVALUATED_AT_ONCE
        return {"num_train_epochs": 1, "per_device_eval_batch_size": batch_size}

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        built_in = (METRICS[name].keys[0] for name in config.reward_function if is_built_in(name))
        return (*cls.metric_names, *built_in)

    def needs_no_reference(self) -> str | None:
        """Names the setting, if any, under which no reference model is loaded."""
        return None

    def encoder(self) -> Encoder:
        columns = None if self.config.environment else columns_read_by(self.reward_sources.functions)
        encoder = self.reward_sources.encoder(self.preprocessor, self._longest_prompt, columns)
        if self._toolbox:
            return replace(encoder, tools=self._toolbox.schemas, may_be_empty=bool(self.config.environment))
        return encoder

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        if switch_off_dropout(model):
            logger.info("The adapter's dropout is off, so that completions are scored as they were sampled.")
        model = model.variant(temperature=self.config.temperature)
        policy = Policy(model, self.source, has_merged=self.method.start.changes_base)
        ref_model = self._reference.load(model) if self._reference else None
        self.rewards = self.reward_sources.load(model.placement, policy)
        self.auxiliary_models += [reward.module for reward in self.rewards.models]
        self.summary["reward"] = str(self.rewards)

        model = self.with_critic(policy)
        if self._servers:
            self._servers.attach(replace(policy, model=model))
        # Only the temperature shapes the distribution, because the loss must know the true probabilities.
        decoding = Decoding(self.schedule.new_tokens, model.temperature)
        generator = Generator(model, self.renderer.stops, decoding, self.config.generation_batch_size)
        self._sampler = RolloutSampler(
            generator, ref_model, self.rewards, self.renderer, self._episodes, self._servers
        )
        return model

    def with_critic(self, policy: Policy) -> ModelWrapper:
        """Returns the model to train, for an algorithm that adds values to it."""
        return policy.model

    def batches(self, data: EpochData, trainer: Trainer) -> Iterator[Sequence[Group]]:
        for prompts in data:
            self.roll_out(prompts, trainer)
            for epoch in range(self.schedule.epochs):
                for minibatch in self.minibatches(len(prompts), data, epoch, trainer):
                    yield [group for index, group in enumerate(self.buffer.groups) if index in minibatch]

    def minibatches(self, prompts: int, data: EpochData, epoch: int, trainer: Trainer) -> list[list[int]]:
        """Divides the indices of a rollout's prompts at random, in the same way after a resume."""
        count, order = math.ceil(prompts / trainer.batch_size), list(range(prompts))
        random.Random(f"{trainer.args.seed} pass {data.first_step + epoch * count}").shuffle(order)
        return [order[start::count] for start in range(count)]

    def roll_out(self, prompts: Sequence[Prompt], trainer: Trainer) -> None:
        """Fills the buffer. A run that resumes in the middle of a rollout has that from its checkpoint."""
        if not (trainer.is_replaying and self.buffer.groups):
            self._noise = _noise(trainer.args.seed, trainer.state.global_step)
            self.buffer.groups, self.buffer.metrics = self.make_experience(prompts, trainer)

    @abstractmethod
    def make_experience(self, prompts: Sequence[Prompt], trainer: Trainer) -> tuple[list[Group], Metrics]:
        """Calls `sample`, and returns what the loss needs, with the metrics to log."""

    def sample(
        self, prompts: Sequence[Prompt], trainer: Trainer, logs_some: bool = True
    ) -> list[list[ScoredCompletion]]:
        """Returns each prompt's rewarded completions, on every rank."""
        seeds = _seeds(self._noise, len(prompts), self.schedule.completions)
        groups = self._sampler.collect(prompts, seeds, trainer, self.with_logprobs)
        if logs_some:
            _log(groups, trainer, "train")
        return groups

    def look_ahead(self, examples: list[Prompt], trainer: Trainer) -> None:
        noise = _noise(trainer.args.seed, trainer.state.global_step + 1)
        self._sampler.start(examples, _seeds(noise, len(examples), self.schedule.completions), trainer)

    def evaluate(self, batches: Iterable[list[Prompt]], trainer: Trainer) -> Evaluation:
        """Every evaluation samples with the same noise, so that only the policy differs."""
        noise = random.Random(f"{trainer.args.seed} evaluation")
        by_batch = [
            self._sampler.collect(prompts, _seeds(noise, len(prompts), 1), trainer, with_logprobs=True)
            for prompts in batches
        ]
        groups = [group for batch in by_batch for group in batch]
        _log(groups, trainer, "eval")
        return Evaluation(summarise(groups), (), trainer.jackknife(groups, summarise), by_batch, summarise)

    def finish(self, metrics: Mapping[str, float], trainer: Trainer) -> Metrics:
        last = self.buffer.metrics
        return {f"last_{name}": last[name] for name in self.progress_metrics if name in last}

    def close(self) -> None:
        if self._servers:
            self._servers.close()

    def dry_run(self, example: Any) -> dict[str, str]:
        """Calls each reward function once, on a group of stand-in completions."""
        ids = self.renderer.turn(Chat([QUESTION, COMPLETION | {"content": _STAND_IN}]), 1).completion
        prompts, functions = [example] * self.schedule.completions, self.reward_sources.functions
        starts = self._episodes.start(prompts) if self._episodes else [(prompt, None) for prompt in prompts]
        group = [
            Completion(prompt, ids, _STAND_IN, stopped=True, environment=state) for prompt, state in starts
        ]
        lines, applies = [], bool(self.reward_sources.models)
        for function in functions:
            scores = function(group, TrainerState(max_steps=1), budget=0)
            for score in (score for score in scores if score is not None):
                require_finite(function, score, group[0])
                applies = True
            lines.append(f"{function.name} gives {scores[0]} to {_STAND_IN!r} on record {example.index + 1}")
        if not applies:
            require_finite(functions[0], None, group[0])
        return {"reward": "\n".join(lines)} if lines else {}

    def next_stage(self, run: str) -> list[str]:
        same = ["--stage", self.config.stage, "--model_name_or_path", run]
        return [*same, *tool_flags(self.config), *reward_flags(self.config), "--dataset", "MORE_PROMPTS"]

    def _open_rewards_and_tools(self, room: int | None) -> None:
        config = self.config
        host = Host([*config.reward_function, *config.tools, config.environment])
        self._toolbox = (
            Toolbox(config, host, config.reward_timeout) if config.tools or config.environment else None
        )
        environment_reward = self._toolbox.reward() if self._toolbox else None
        if not (config.reward_model or config.reward_function or environment_reward):
            also = ", or an --environment with get_reward" if config.environment else ""
            raise UsageError(f"--stage {config.stage} needs --reward_model or --reward_function{also}.")
        self.reward_sources = RewardSources(config, self.source, self.preprocessor, host, environment_reward)
        self.auxiliary_sources += [("reward_model", model.source) for model in self.reward_sources.models]
        self._episodes: Episodes | None = None
        if self._toolbox:
            self._episodes = Episodes(self._toolbox, self.renderer, config.max_turns, room)
            self.alert_rules = [*self.alert_rules, FAILING_TOOLS]
            self.summary["tools"] = (
                f"{', '.join(self._toolbox.names) or 'none'}; up to {config.max_turns} turns"
            )


def _noise(seed: int, step: int) -> random.Random:
    return random.Random(f"{seed} rollout {step}")


def _seeds(noise: random.Random, prompts: int, completions: int) -> list[list[int]]:
    return [[noise.getrandbits(63) for _ in range(completions)] for _ in range(prompts)]


def _log(groups: Sequence[Sequence[ScoredCompletion]], trainer: Trainer, split: str) -> None:
    if trainer.args.should_save:
        samples = [sample for group in groups for sample in group][:_SAMPLES_LOGGED]
        entries = (sample.log_entry(trainer.state.global_step, split) for sample in samples)
        logs.append(Path(trainer.args.output_dir, ROLLOUTS), entries)
