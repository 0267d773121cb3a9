"""A rollout: the policy's answers to some prompts, with their scores and log-probabilities."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.rendering import ChatRenderer
from llmtune.data.sequences import Example, TokenSequence
from llmtune.engine import memory
from llmtune.engine.runtime import Runtime
from llmtune.errors import UsageError
from llmtune.models.scorer import Scorer, Scores
from llmtune.models.source import ModelSource
from llmtune.models.value_head import Spread
from llmtune.rl.judges import open_reward_model
from llmtune.rl.reference import Reference
from llmtune.rl.reward_function import RewardFunction
from llmtune.rl.reward_model import RewardModel
from llmtune.rl.rewards import Completion, Reward
from llmtune.rl.sampling import Sampler, TransformersSampler


@dataclass(frozen=True)
class Answer:
    completion: Completion
    sequence: TokenSequence  # the prompt and then the answer, whose tokens are the targets
    rewards: list[float]  # one from each source
    policy: Scores  # as it was when it sampled
    log_ratio: Tensor  # [answer tokens] of the policy's probability to the reference's

    @property
    def score(self) -> float:
        return sum(self.rewards)


class Rollouts:
    """Built before any weights are loaded, so that a wrong reward or reference is refused at once."""

    _sampler: Sampler

    def __init__(self, config: Config, source: ModelSource, renderer: ChatRenderer) -> None:
        self._config, self._source, self._renderer = config, source, renderer
        self._reference = Reference(config, source)
        self._reward_model = (
            open_reward_model(config.reward_model, config, renderer) if config.reward_model else None
        )
        function = RewardFunction(config.reward_function) if config.reward_function else None
        self.rewards: list[Reward] = [each for each in (self._reward_model, function) if each is not None]
        if not self.rewards:
            raise UsageError(f"--stage {config.stage} needs --reward_model or --reward_function.")
        self.sources = {"ref_model": self._reference.source} if config.ref_model else {}
        if self._reward_model:
            self.sources["reward_model"] = self._reward_model.source

    @property
    def known_spread(self) -> Spread | None:
        """Of the scores, if they come from a reward model alone that has it on record."""
        only, *others = self.rewards
        head = only.model.value_head if isinstance(only, RewardModel) and not others else None
        return head.spread if head else None

    def load(self, policy: Scorer, facts: dict[str, str]) -> list[nn.Module]:
        """Loads and returns the frozen models, and says in `facts` what they are."""
        config, renderer = self._config, self._renderer
        policy.temperature = config.temperature
        self._sampler = TransformersSampler(
            policy, renderer.stops, config.max_new_tokens, config.generation_batch_size
        )
        facts["reference"] = self._reference.load(policy, renderer.tokenizer.encode(renderer.sample))
        facts["reward"] = " plus ".join(reward.name for reward in reversed(self.rewards))
        if self._reward_model:
            placement = policy.placement.moved(config.reward_model_device)
            facts["reward"] += f", {self._reward_model.load(placement, policy, self._source)}"
        return [each.model for each in (self._reference, self._reward_model) if each]

    def collect(
        self, prompts: Sequence[Example], seeds: Sequence[int], runtime: Runtime, state: TrainerState
    ) -> list[Answer]:
        """Every rank gets every answer, so that any statistic of them is one over all ranks."""
        seed_of = {id(prompt): seed for prompt, seed in zip(prompts, seeds, strict=True)}
        with runtime.generating(self._config):
            answers = runtime.spread(
                lambda own: self._answer(own, [seed_of[id(each)] for each in own], runtime, state), prompts
            )
        for answer in answers:
            for reward, score in zip(self.rewards, answer.rewards, strict=True):
                if not math.isfinite(score):
                    raise UsageError(
                        f"The reward from {reward.name} is {score}, not a finite number, for the answer "
                        f"{answer.completion.text!r} to row {answer.completion.prompt.row + 1}."
                    )
        return answers

    def _answer(
        self, prompts: list[Example], seeds: list[int], runtime: Runtime, state: TrainerState
    ) -> list[Answer]:
        starts = [prompt.sequences[0].ids for prompt in prompts]
        size = self._config.generation_batch_size
        with memory.advising(f"Lower --generation_batch_size from {size}, or --max_new_tokens."):
            sampled = self._sampler.sample(starts, seeds, runtime.budget)
        completions, examples = [], []
        for prompt, start, ids in zip(prompts, starts, sampled, strict=True):
            completions.append(Completion.of(prompt, ids, self._renderer))
            examples.append(Example(prompt.row, [TokenSequence.labelled(start + ids, len(start))]))
        rewards = zip(*(reward(completions, state, runtime.budget) for reward in self.rewards), strict=True)
        # Scored afresh on packed rows, as in training, so that the first probability ratio is 1.
        own = runtime.scorer.infer(examples, runtime.budget, entropy=True)
        reference = self._reference.model.infer(examples, runtime.budget)
        return [
            Answer(completion, example.sequences[0], list(scores), policy, policy.logprobs - frozen.logprobs)
            for completion, example, scores, policy, frozen in zip(
                completions, examples, rewards, own, reference, strict=True
            )
        ]


def summarise(answers: Sequence[Answer]) -> dict[str, float]:
    """The figures of a rollout. Those that a reward function logs come first, so they displace none."""
    completions = [answer.completion for answer in answers]
    names = dict.fromkeys(name for completion in completions for name in completion.figures)
    return {
        **{
            name: statistics.fmean(each.figures[name] for each in completions if name in each.figures)
            for name in names
        },
        "reward": statistics.fmean(answer.score for answer in answers),
        "kl": statistics.fmean(answer.log_ratio.sum().item() for answer in answers),
        "entropy": torch.cat([answer.policy.entropy for answer in answers]).mean().item(),
        "answer_length": statistics.fmean(len(completion.ids) for completion in completions),
        "stop_rate": statistics.fmean(completion.stopped for completion in completions),
    }
