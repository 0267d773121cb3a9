"""Samples the policy's completions of some prompts, and scores them."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from llmtune.core import out_of_memory
from llmtune.data.batches import share_of_rank
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import Example
from llmtune.generation.completion import Completion
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Sampler
from llmtune.models.output import Output
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.weighted import Rewards
from llmtune.rl.episodes import Episodes
from llmtune.rl.trajectories import Trajectory
from llmtune.rl.vllm_sampler import VllmSampler
from llmtune.training.trainer import Trainer

Item = TypeVar("Item")

_NOT_SCORED = Output.of([torch.zeros(0)] * 5)


@dataclass(frozen=True)
class ScoredCompletion:
    """A completion with its rewards and log-probabilities. What was not computed is empty."""

    completion: Completion
    rewards: Mapping[str, float | None]  # by source; None where it does not apply
    score: float  # their weighted sum
    policy: Output  # as it was when it sampled
    ref_logprobs: Tensor  # [completion tokens]

    @property
    def log_ratio(self) -> Tensor:
        return self.policy.logprobs - self.ref_logprobs

    @property
    def kl(self) -> float | None:
        return self.log_ratio.sum().item() if len(self.ref_logprobs) and len(self.policy.logprobs) else None

    def trajectory(self, advantages: Tensor | float, **per_token: Tensor) -> Trajectory:
        """Returns what a loss sees of the sample. One number is the advantage of each of its tokens."""
        completion = self.completion
        return Trajectory(
            completion.prompt.index,
            [completion.sequence],
            advantages=torch.as_tensor(advantages, dtype=torch.float32).expand(completion.length),
            old_logprobs=self.policy.logprobs,
            ref_logprobs=self.ref_logprobs,
            old_values=self.policy.values,
            server_logprobs=torch.tensor(completion.server_logprobs),
            **per_token,  # type: ignore[arg-type]
        )

    def metrics(self) -> dict[str, float]:
        """Returns the sample's metrics. A reward function's come first, so they cannot replace ours."""
        completion = self.completion
        metrics = {
            **completion.metrics,
            **{f"rewards/{name}/mean": score for name, score in self.rewards.items()},
            "reward": self.score,
            "kl": self.kl,
            "completion_length": completion.length,
            "stop_rate": completion.stopped,
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def log_entry(self, step: int, split: str) -> dict[str, Any]:
        """Returns the sample's line of rollouts.jsonl."""
        entry = {
            "step": step,
            "split": split,
            "prompt": self.completion.prompt.messages[-1]["content"],
            "answer": self.completion.text,
            "reward": self.score,
            "kl": self.kl,
            "stopped": self.completion.stopped,
        }
        entry |= {"reasoning": self.completion.reasoning} if self.completion.reasoning else {}
        entry |= {"episode": self.completion.messages} if self.completion.messages else {}
        entry |= {"rewards": dict(self.rewards)} if len(self.rewards) > 1 else {}
        return entry | {name: value for name, value in self.completion.notes.items() if name not in entry}


class _Sample(NamedTuple):
    completion: Completion
    output: Output | None  # the policy's, if generation could keep it
    rewards: list[float | None]  # from the functions


class _Scores(NamedTuple):
    policy: Output
    ref_logprobs: Tensor
    rewards: list[float]  # from the models


class RolloutSampler:
    def __init__(
        self,
        generator: Generator,
        reference: ModelWrapper | None,
        rewards: Rewards,
        renderer: ChatRenderer,
        episodes: Episodes | None = None,
        servers: VllmSampler | None = None,
    ) -> None:
        self._generator, self._policy, self._reference = generator, generator.model, reference
        self._rewards, self._renderer, self._episodes, self._servers = rewards, renderer, episodes, servers

    def collect(
        self, prompts: Sequence[Prompt], seeds: Sequence[list[int]], trainer: Trainer, with_logprobs: bool
    ) -> list[list[ScoredCompletion]]:
        """Returns a sample for each seed of each prompt. Every rank gets all of them."""

        def sample_groups(shard: list[Prompt]) -> list[list[_Sample]]:
            return by_prompt(self._sample(*_repeated(shard, prompts, seeds), trainer, with_logprobs))

        def score_groups(shard: list[Prompt]) -> list[list[_Scores]]:
            samples = [sample for prompt in shard for sample in samples_of[id(prompt)]]
            return by_prompt(self._score(samples, trainer, with_logprobs))

        def by_prompt(items: list[Item]) -> list[list[Item]]:
            return [items[start : start + len(seeds[0])] for start in range(0, len(items), len(seeds[0]))]

        # Each rank samples on its own. The models then read the samples as training does, split if it is.
        with nullcontext() if self._servers else trainer.generating():
            with self._servers.serving(trainer) if self._servers else nullcontext():
                groups = trainer.map_and_gather(sample_groups, prompts)
            samples_of = dict(zip(map(id, prompts), groups, strict=True))
            scores = trainer.map_and_gather(score_groups, prompts, split=True)
        return [list(map(self._join, *group)) for group in zip(groups, scores, strict=True)]

    def start(self, prompts: Sequence[Prompt], seeds: Sequence[list[int]], trainer: Trainer) -> None:
        """Has the servers start on what `collect` will ask for, with the policy as it is now."""
        assert self._servers is not None
        self._servers.update(trainer)
        shard = share_of_rank(prompts, trainer.mesh.rank, trainer.mesh.size)
        repeated, shard_seeds = _repeated(shard, prompts, seeds)
        self._servers.sample_ahead([prompt.ids for prompt in repeated], shard_seeds)

    def _sample(
        self, prompts: list[Prompt], seeds: list[int], trainer: Trainer, with_logprobs: bool
    ) -> list[_Sample]:
        budget = trainer.micro_batch_tokens
        with out_of_memory.advising(out_of_memory.for_generation(self._generator.largest_batch)):
            # The first rollout is scored just as the reference will score it, so that its KL is exactly 0.
            completions, outputs = self._complete(
                prompts, seeds, budget, with_logprobs and trainer.state.global_step > 0
            )
        rewards = [function(completions, trainer.state, budget) for function in self._rewards.functions]
        return [
            _Sample(completion, outputs[index] if outputs else None, [scores[index] for scores in rewards])
            for index, completion in enumerate(completions)
        ]

    def _score(self, samples: list[_Sample], trainer: Trainer, with_logprobs: bool) -> list[_Scores]:
        budget, completions = trainer.micro_batch_tokens, [sample.completion for sample in samples]
        rewards = [model(completions, trainer.state, budget) for model in self._rewards.models]
        examples = [Example(completion.prompt.index, [completion.sequence]) for completion in completions]
        policy = reference = [_NOT_SCORED] * len(examples)
        if with_logprobs and not all(sample.output for sample in samples):
            policy = self._policy.infer(examples, budget, entropy=True)
        if self._reference:
            reference = self._reference.infer(examples, budget)
        return [
            _Scores(policy[index], reference[index].logprobs, [scores[index] for scores in rewards])
            for index in range(len(samples))
        ]

    def _join(self, sample: _Sample, scores: _Scores) -> ScoredCompletion:
        rewards = [*scores.rewards, *sample.rewards]
        return ScoredCompletion(
            sample.completion,
            dict(zip(self._rewards.labels, rewards, strict=True)),
            self._rewards.total(sample.completion, rewards),
            sample.output or scores.policy,
            scores.ref_logprobs,
        )

    def _complete(
        self, prompts: list[Prompt], seeds: list[int], micro_batch_tokens: int, wants_output: bool
    ) -> tuple[list[Completion], list[Output] | None]:
        """Also returns the policy's outputs, if generation could keep them."""
        sampler: Sampler = self._servers or self._generator
        if self._episodes:
            return self._episodes.play(prompts, seeds, sampler, micro_batch_tokens), None
        sampled = sampler.sample(
            [prompt.ids for prompt in prompts], seeds, micro_batch_tokens, wants_output=wants_output
        )
        completions = [
            replace(Completion.of(prompt, tokens.ids, self._renderer), server_logprobs=tokens.logprobs)
            for prompt, tokens in zip(prompts, sampled, strict=True)
        ]
        outputs = [tokens.output for tokens in sampled if tokens.output]
        return completions, outputs if len(outputs) == len(sampled) else None


def _repeated(
    shard: Sequence[Prompt], prompts: Sequence[Prompt], seeds: Sequence[list[int]]
) -> tuple[list[Prompt], list[int]]:
    """Returns a prompt and a seed for each completion of a rank's `shard` of the prompts."""
    seeds_of = {id(prompt): group for prompt, group in zip(prompts, seeds, strict=True)}
    pairs = [(prompt, seed) for prompt in shard for seed in seeds_of[id(prompt)]]
    return [prompt for prompt, _ in pairs], [seed for _, seed in pairs]


def summarise(groups: Sequence[Sequence[ScoredCompletion]]) -> dict[str, float]:
    """Returns the metrics of a rollout."""
    samples = [sample for group in groups for sample in group]
    logs = [sample.metrics() for sample in samples]
    names = dict.fromkeys(name for log in logs for name in log)
    metrics = {name: statistics.fmean(log[name] for log in logs if name in log) for name in names}
    entropy = torch.cat([sample.policy.entropy for sample in samples])
    return metrics | ({"entropy": entropy.mean().item()} if len(entropy) else {})
