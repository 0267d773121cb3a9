"""A rollout: the policy's answers to some prompts, with their scores and log-probabilities."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.examples import Example
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scorer, Scores
from llmtune.models.value_head import MeanStd
from llmtune.rl.reference import Reference
from llmtune.rl.rewards.base import Completion, Reward
from llmtune.rl.rewards.function import RewardFunction
from llmtune.rl.rewards.loading import open_reward_models
from llmtune.rl.rewards.model import RewardModel
from llmtune.rl.sampling import Sampler, TransformersSampler
from llmtune.training import memory
from llmtune.training.runtime import Runtime

_NOT_SCORED = Scores(*[torch.zeros(0)] * 5)


@dataclass(frozen=True)
class Answer:
    """What was not computed is empty."""

    completion: Completion
    rewards: list[float | None]  # from each source; None where it does not apply
    score: float  # their weighted sum
    policy: Scores  # as it was when it sampled
    reference: Tensor  # [answer tokens], the reference's log-probabilities

    @property
    def log_ratio(self) -> Tensor:
        return self.policy.logprobs - self.reference

    @property
    def kl(self) -> float | None:
        return self.log_ratio.sum().item() if len(self.reference) and len(self.policy.logprobs) else None

    def figures(self) -> dict[str, float]:
        """Those that a reward function logs come first, so they displace none."""
        completion, parts = self.completion, self.rewards if self.rewards[1:] else []
        known = {
            **completion.figures,
            **{f"reward_{number}": score for number, score in enumerate(parts, 1)},
            "reward": self.score,
            "kl": self.kl,
            "answer_length": len(completion.ids),
            "stop_rate": completion.stopped,
        }
        return {name: value for name, value in known.items() if value is not None}


class Rollouts:
    """Built before any weights are loaded, so that a wrong reward or reference is refused at once."""

    _sampler: Sampler

    def __init__(
        self, config: Config, source: ModelSource, renderer: ChatRenderer, reference: Reference | None
    ) -> None:
        self._config, self._source, self._renderer, self._reference = config, source, renderer, reference
        self._judges = open_reward_models(config, renderer)
        modules: dict[Path, ModuleType] = {}
        functions = [RewardFunction(each, modules) for each in config.reward_function]
        self.rewards: list[Reward] = [*self._judges, *functions]
        if not self.rewards:
            raise UsageError(f"--stage {config.stage} needs --reward_model or --reward_function.")
        self._weights = config.reward_weights or [1.0] * len(self.rewards)
        if len(self._weights) != len(self.rewards):
            names = ", ".join(reward.name for reward in self.rewards)
            raise UsageError(f"--reward_weights needs one number for each of: {names}.")
        self.sources = {f"reward_model {judge.name}": judge.source for judge in self._judges}
        self.sources |= reference.sources if reference else {}

    @property
    def known_spread(self) -> MeanStd | None:
        """Of the scores, if they come from a reward model alone that has it on record."""
        only = self.rewards[0]
        head = only.model.value_head if isinstance(only, RewardModel) and self._weights == [1] else None
        return head.spread if head else None

    def load(self, policy: Scorer, facts: dict[str, str]) -> list[nn.Module]:
        """Loads and returns the frozen models, and says in `facts` what they are."""
        config, placement = self._config, policy.placement.moved(self._config.reward_model_device)
        policy.temperature = config.temperature
        self._sampler = TransformersSampler(
            policy, self._renderer.stops, config.max_new_tokens, config.generation_batch_size
        )
        if self._reference:
            facts["reference"] = self._reference.load(policy)
        places = [f", {judge.load(placement, policy, self._source)}" for judge in self._judges]
        places += [""] * len(config.reward_function)
        facts["reward"] = "\nplus ".join(
            f"{weight:g} x " * (weight != 1) + reward.name + place
            for weight, reward, place in zip(self._weights, self.rewards, places, strict=True)
        )
        return [each.model for each in (self._reference, *self._judges) if each]

    def collect(
        self,
        prompts: Sequence[Example],
        seeds: Sequence[list[int]],
        runtime: Runtime,
        state: TrainerState,
        scores_policy: bool,
    ) -> list[Answer]:
        """An answer for each seed of each prompt. Every rank gets all, for statistics over all ranks."""
        seeds_of = {id(prompt): own for prompt, own in zip(prompts, seeds, strict=True)}

        def answer_groups(own: list[Example]) -> list[list[Answer]]:
            asked = [(prompt, seed) for prompt in own for seed in seeds_of[id(prompt)]]
            answers = iter(self._answer(asked, runtime, state, scores_policy))
            return [[next(answers) for _ in seeds_of[id(prompt)]] for prompt in own]

        with runtime.generating(self._config):
            answers = [answer for group in runtime.spread(answer_groups, prompts) for answer in group]
        for answer in answers:
            given = [each for each in zip(self.rewards, answer.rewards, strict=True) if each[1] is not None]
            for reward, score in given or [(self.rewards[0], None)]:
                if score is None or not math.isfinite(score):
                    raise UsageError(
                        f"The reward from {reward.name} is {score}, not a finite number, for the answer "
                        f"{answer.completion.text!r} to row {answer.completion.prompt.row + 1}."
                    )
        return answers

    def _answer(
        self, asked: list[tuple[Example, int]], runtime: Runtime, state: TrainerState, scores_policy: bool
    ) -> list[Answer]:
        # The first rollout is scored just as the reference will score it, so that its KL is exactly 0.
        completions, own = self._sample(asked, runtime.budget, scores_policy and state.global_step > 0)
        examples, budget = [Example(each.prompt.row, [each.sequence]) for each in completions], runtime.budget
        rewards = zip(*(reward(completions, state, budget) for reward in self.rewards), strict=True)
        unscored = [_NOT_SCORED] * len(examples)
        if own is None:
            own = runtime.scorer.infer(examples, budget, entropy=True) if scores_policy else unscored
        frozen = self._reference.model.infer(examples, budget) if self._reference else unscored
        return [
            Answer(each, list(scores), self._weigh(scores), policy, other.logprobs)
            for each, scores, policy, other in zip(completions, rewards, own, frozen, strict=True)
        ]

    def _sample(
        self, asked: list[tuple[Example, int]], budget: int, with_scores: bool
    ) -> tuple[list[Completion], list[Scores] | None]:
        prompts, seeds = zip(*asked, strict=True)
        starts = [prompt.sequences[0].ids for prompt in prompts]
        with memory.advising(memory.for_generation(self._config.generation_batch_size)):
            if with_scores:
                sampled, scores = self._sampler.sample_with_scores(starts, seeds, budget)
            else:
                sampled, scores = self._sampler.sample(starts, seeds, budget), None
        return [Completion.of(*each, self._renderer) for each in zip(prompts, sampled, strict=True)], scores

    def _weigh(self, scores: Sequence[float | None]) -> float:
        return sum(weight * (score or 0.0) for weight, score in zip(self._weights, scores, strict=True))


def summarise(answers: Sequence[Answer]) -> dict[str, float]:
    """The figures of a rollout."""
    logs = [answer.figures() for answer in answers]
    names = dict.fromkeys(name for log in logs for name in log)
    figures = {name: statistics.fmean(log[name] for log in logs if name in log) for name in names}
    entropy = torch.cat([answer.policy.entropy for answer in answers])
    return figures | ({"entropy": entropy.mean().item()} if len(entropy) else {})
