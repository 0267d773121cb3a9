"""Holds what the stages that learn from the policy's own completions share."""

import logging
import math
import random
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from transformers import TrainerState

from llmtune.core.config.stage_options import OnlineConfig
from llmtune.core.file_names import ROLLOUTS
from llmtune.data.chat.rendering import COMPLETION, QUESTION
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.formats.layouts import Chat
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.generation.completion import Completion
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.loader import switch_off_dropout
from llmtune.models.wrapper import Scorer
from llmtune.rewards.metrics.built_in import METRICS, is_built_in
from llmtune.rewards.user_code.host import Host
from llmtune.rewards.weighted import Rewards, RewardSources, columns_read_by, require_finite
from llmtune.rl import trajectories
from llmtune.rl.alerts import FAILING_TOOLS, UNFINISHED, of_servers
from llmtune.rl.episodes import Episodes
from llmtune.rl.reference import Reference
from llmtune.rl.rollouts import Rollouts, Sample, summarise
from llmtune.rl.toolbox import Toolbox
from llmtune.rl.trajectories import Group, Trajectory
from llmtune.rl.vllm_sampler import VllmSampler, require_plain_lora
from llmtune.runs.store import logs
from llmtune.training.loss import Evaluation, Metrics, Objective
from llmtune.training.rates import REINFORCEMENT
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Context, Setup, Stage

logger = logging.getLogger(__name__)

_SAMPLES_LOGGED = 4  # of each rollout
_EVALUATED_AT_ONCE = 256  # prompts, which the generator divides into batches that fit
_STAND_IN = "This is a sample completion."


class OnlineStage(Stage):
    metric_names = ("reward", "kl", "entropy", "answer_length", "stop_rate")
    rates = REINFORCEMENT

    def __init__(self, config: OnlineConfig, context: Context, no_reference_with: str | None = None) -> None:
        super().__init__(config, context)
        context.require_policy()
        self.preprocessor = context.open_preprocessor(config, first_record(context.data, by_line=True))
        self.config = config = context.with_new_tokens(config, self.preprocessor, context.positions)
        room = context.positions - config.max_new_tokens if context.positions else context.cutoff_len
        if room < 1:
            limit = context.source.positions
            raise UsageError(
                f"--max_new_tokens leaves no room for a prompt in the model's {limit} positions."
            )
        self.renderer = self.preprocessor.renderer
        self._reference = reference = Reference.if_needed(config, context, unless=no_reference_with)
        host = Host([*config.reward_function, *config.tools, config.environment])
        toolbox = Toolbox(config, host, config.reward_timeout) if config.tools or config.environment else None
        own_reward = toolbox.reward() if toolbox else None
        if not (config.reward_model or config.reward_function or own_reward):
            also = ", or an --environment with get_reward" if config.environment else ""
            raise UsageError(f"--stage {context.stage} needs --reward_model or --reward_function{also}.")
        self.rewards = RewardSources(config, context.source, self.preprocessor, host, own_reward)
        limit, passed = (
            min(context.cutoff_len, room),
            None if config.environment else columns_read_by(self.rewards.functions),
        )
        self.encoder = self.rewards.encoder(self.preprocessor, limit, passed)
        self.episodes: Episodes | None = None
        if toolbox:
            self.encoder = replace(self.encoder, tools=toolbox.schemas, may_be_empty=bool(config.environment))
            self.episodes = Episodes(
                toolbox, self.renderer, config.max_turns, room if context.positions else None
            )
            self.signs = [*self.signs, FAILING_TOOLS]
            self.facts = {"tools": f"{', '.join(toolbox.names) or 'none'}; up to {config.max_turns} turns"}
        self.servers: VllmSampler | None = None
        if config.rollout_engine == "vllm":
            self.servers = VllmSampler(config, context.source, self.renderer, limit + config.max_new_tokens)
            self.signs = [*self.signs, of_servers(self.servers.most_gap)]
            self.facts = {**self.facts, "rollouts": str(self.servers)}
        self.signs = [*self.signs, *([] if self.renderer.is_plain else [UNFINISHED])]
        self.headline = ("reward", "kl" if reference else "answer_length")
        self.copies_policy = bool(reference)
        self.companions = [("reward_model", each.source) for each in self.rewards.models]
        self.companions += reference.companions if reference else []

    @classmethod
    def defaults(cls, config: OnlineConfig) -> dict[str, Any]:
        return {
            "num_train_epochs": 1,
            "per_device_eval_batch_size": config.generation_batch_size or _EVALUATED_AT_ONCE,
        }

    @classmethod
    def evaluated(cls, config: OnlineConfig) -> tuple[str, ...]:
        return (
            *cls.metric_names,
            *(METRICS[each].keys[0] for each in config.reward_function if is_built_in(each)),
        )

    def rehearse(self, example: Any) -> dict[str, str]:
        """Calls each reward function once, on a group of stand-in completions."""
        ids = self.renderer.turn(Chat([QUESTION, COMPLETION | {"content": _STAND_IN}]), 1).completion
        prompts = [example] * self.schedule.completions
        starts = self.episodes.start(prompts) if self.episodes else [(prompt, None) for prompt in prompts]
        group = [Completion(prompt, ids, _STAND_IN, stopped=True, environment=own) for prompt, own in starts]
        lines, applies = [], bool(self.rewards.models)
        for function in self.rewards.functions:
            scores = function(group, TrainerState(max_steps=1), budget=0)
            for score in (score for score in scores if score is not None):
                require_finite(function, score, group[0])
                applies = True
            lines.append(f"{function.name} gives {scores[0]} to {_STAND_IN!r} on record {example.index + 1}")
        if not applies:
            require_finite(self.rewards.functions[0], None, group[0])
        return {"reward": "\n".join(lines)} if lines else {}

    def setup(self, policy: Policy) -> Setup:
        if self.servers:
            require_plain_lora(policy)
        if switch_off_dropout(policy.scorer):
            logger.info("The adapter's dropout is off, so that completions are scored as they were sampled.")
        policy = replace(policy, scorer=policy.scorer.variant(temperature=self.config.temperature))
        reference, words = self._reference.load(policy.scorer) if self._reference else (None, "")
        rewards = self.rewards.load(policy)
        own = self.setup_objective(policy, reference, rewards)
        frozen = [*filter(None, [reference]), *(each.module for each in rewards.models)]
        facts = {**({"reference": words} if reference else {}), "reward": str(rewards), **own.facts}
        return replace(own, frozen=frozen, facts=facts)

    @abstractmethod
    def setup_objective(self, policy: Policy, reference: Scorer | None, rewards: Rewards) -> Setup: ...


class OnlineObjective(Objective[Trajectory]):
    """A rollout completes one draw of prompts, and feeds the steps that the schedule gives that draw."""

    def __init__(
        self, rollouts: Rollouts, headline: Sequence[str], completions: int = 1, scores_policy: bool = True
    ) -> None:
        """With `scores_policy`, a rollout also has the probabilities that its tokens were drawn with."""
        self._rollouts, self._headline = rollouts, headline
        self._completions, self._scores_policy = completions, scores_policy
        self.looks_ahead = rollouts.overlap
        self.groups: list[Group] = []  # of the rollout in use. With none, the next step samples anew.
        self.rollout_metrics: Metrics = {}

    @abstractmethod
    def roll_out(
        self, prompts: Sequence[Prompt], noise: random.Random, runtime: Runtime
    ) -> tuple[list[Group], Metrics]:
        """Samples the prompts' completions, and returns what the loss needs, with the rollout's metrics."""

    def sample(
        self, prompts: Sequence[Prompt], noise: random.Random, runtime: Runtime, logs_some: bool = True
    ) -> list[Sample]:
        seeds = _seeds(noise, len(prompts), self._completions)
        samples = self._rollouts.collect(prompts, seeds, runtime, self._scores_policy)
        if logs_some:
            _log(samples, runtime, "train")
        return samples

    def units(self, example: Trajectory) -> int:
        return example.targets

    def prepare(self, examples: list[Prompt], runtime: Runtime, step_of_draw: int = 0) -> list[Group]:
        args, step = runtime.args, runtime.state.global_step
        if step_of_draw == 0 or not self.groups:
            self.groups, self.rollout_metrics = self.roll_out(examples, _noise(args.seed, step), runtime)
        batches = math.ceil(len(self.groups) / (args.per_device_train_batch_size * args.world_size))
        order = list(self.groups)
        random.Random(f"{args.seed} pass {step - step_of_draw % batches}").shuffle(order)
        return order[step_of_draw % batches :: batches]

    def look_ahead(self, examples: list[Prompt], runtime: Runtime) -> None:
        noise = _noise(runtime.args.seed, runtime.state.global_step + 1)
        self._rollouts.start(examples, _seeds(noise, len(examples), self._completions), runtime)

    def close(self) -> None:
        self._rollouts.close()

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        return self.rollout_metrics

    def evaluate(self, batches: Iterable[list[Prompt]], runtime: Runtime) -> Evaluation:
        """Every evaluation samples with the same noise, so that only the policy differs."""
        noise, samples = random.Random(f"{runtime.args.seed} evaluation"), []
        for batch in batches:
            samples += self._rollouts.collect(
                batch, _seeds(noise, len(batch), 1), runtime, scores_policy=True
            )
        _log(samples, runtime, "eval")
        return Evaluation(summarise(samples), [])

    def finish(self, metrics: Mapping[str, float], train: datasets.Dataset, runtime: Runtime) -> Metrics:
        return {f"last_{name}": self.rollout_metrics[name] for name in self._headline}

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": self.rollout_metrics, **trajectories.to_tensors(self.groups)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.groups, self.rollout_metrics = trajectories.from_tensors(state), state["metrics"]


def _noise(seed: int, step: int) -> random.Random:
    return random.Random(f"{seed} rollout {step}")


def _seeds(noise: random.Random, prompts: int, each: int) -> list[list[int]]:
    return [[noise.getrandbits(63) for _ in range(each)] for _ in range(prompts)]


def _log(samples: Sequence[Sample], runtime: Runtime, split: str) -> None:
    if runtime.args.should_save:
        entries = (each.log_entry(runtime.state.global_step, split) for each in samples[:_SAMPLES_LOGGED])
        logs.append(Path(runtime.args.output_dir, ROLLOUTS), entries)
