"""Run with: llmtune --stage examples/rloo.py:RLOO --reward_function examples/rewards.py:brevity ..."""

from dataclasses import replace

import torch
from pydantic import Field

import llmtune
from llmtune.stages.online import Group, OnlineStage, joined, summarise


class RLOO(OnlineStage):
    """REINFORCE, with the mean reward of a prompt's other completions as the baseline (arXiv 2402.14740)."""

    class Config(llmtune.Options):
        rloo_k: int = Field(4, ge=2)
        """Number of completions for each prompt."""
        rloo_kl_coef: float = 0.05
        """Weight of the KL penalty in the reward."""

    def __init__(self, *args):
        super().__init__(*args)
        self.schedule = replace(self.schedule, completions=self.config.rloo_k)

    def make_experience(self, prompts, trainer):
        samples_by_prompt, groups = self.sample(prompts, trainer), []
        for samples in samples_by_prompt:
            rewards = torch.tensor(
                [sample.score - self.config.rloo_kl_coef * sample.kl for sample in samples]
            )
            baselines = (rewards.sum() - rewards) / (len(rewards) - 1)
            pairs = zip(samples, rewards - baselines, strict=True)
            groups.append(Group.of([sample.trajectory(advantage) for sample, advantage in pairs]))
        return groups, summarise(samples_by_prompt)

    def count(self, example):
        return 1  # the loss is a mean over completions, and not over tokens

    def loss(self, output, examples):
        advantages = joined(examples, output.logprobs.device).advantages
        return llmtune.Loss(-(advantages * output.logprobs).sum())
