"""Trains with GRPO, which moves the policy towards the completions that beat their group's mean reward."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from llmtune.data.encoders.prompts import Prompt
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.output import Output
from llmtune.rl import losses
from llmtune.rl.advantages import group_advantages
from llmtune.rl.alerts import OF_GRPO
from llmtune.rl.rollouts import ScoredCompletion, summarise
from llmtune.rl.trajectories import Group, Trajectory, joined
from llmtune.stages.online import OnlineStage
from llmtune.stages.options import GrpoConfig
from llmtune.training.loss import Loss, Metrics
from llmtune.training.schedule import EpochData
from llmtune.training.trainer import Trainer

_CLIP = 0.2


class GRPO(OnlineStage):
    """The loss is the weighted mean over completion tokens of the clipped policy loss plus beta KL.

    Every token of a completion has the advantage (r - mean(r)) / std(r), over its prompt's group. A step
    takes a whole rollout. See Shao et al. (2024), https://arxiv.org/abs/2402.03300, and for ratios of whole
    sequences Zheng et al. (2025), https://arxiv.org/abs/2507.18071.
    """

    Config = GrpoConfig
    alert_rules = OF_GRPO

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self.schedule = replace(self.schedule, epochs=config.grpo_epochs, completions=config.num_generations)
        # A lone step is taken by the very policy that sampled, so it needs no old probabilities.
        self.with_logprobs = config.grpo_epochs > 1
        of_ratios = {
            "--grpo_clip": config.grpo_clip,
            "--grpo_clip_high": config.grpo_clip_high,
            "--importance_sampling_level sequence": config.importance_sampling_level == "sequence",
        }
        if config.grpo_epochs == 1 and (flag := next(filter(of_ratios.get, of_ratios), None)):
            raise UsageError(f"{flag} has no effect with --grpo_epochs 1, where every ratio is 1.")

    @classmethod
    def evaluated(cls, config: Any) -> tuple[str, ...]:
        return tuple(name for name in super().evaluated(config) if name != "kl" or config.grpo_kl_coef)

    def needs_no_reference(self) -> str | None:
        return None if self.config.grpo_kl_coef else "--grpo_kl_coef 0"

    def batches(self, data: EpochData, trainer: Trainer) -> Iterator[Sequence[Group]]:
        for prompts in data:
            self.roll_out(prompts, trainer)
            for _ in range(self.config.grpo_epochs):
                yield self.buffer.groups

    def make_experience(self, prompts: Sequence[Prompt], trainer: Trainer) -> tuple[list[Group], Metrics]:
        """The metrics are of the first samples, because resampling and dropping would bias them."""
        config, groups = self.config, self.sample(prompts, trainer)
        stds = _scores(groups).std(1)
        metrics = summarise(groups)
        metrics |= {
            "reward_std": stds.mean().item(),
            "frac_reward_zero_std": (stds == 0).double().mean().item(),
        }

        for _ in range(config.resample_tied_groups):
            if tied := [index for index, group in enumerate(groups) if _is_tied(group)]:
                again = self.sample([prompts[index] for index in tied], trainer, logs_some=False)
                for index, group in zip(tied, again, strict=True):
                    groups[index] = group
        if config.resample_tied_groups or config.drop_tied_groups:
            metrics["useful_groups"] = 1 - sum(map(_is_tied, groups)) / len(groups)
        if config.drop_tied_groups:  # a step needs something to run, even if that teaches nothing
            groups = [group for group in groups if not _is_tied(group)] or groups[:1]

        advantages = group_advantages(_scores(groups), config.scale_rewards).tolist()
        mean_length = statistics.fmean(sample.completion.length for group in groups for sample in group)

        def trajectory(sample: ScoredCompletion, advantage: float) -> Trajectory:
            # The trainer takes the mean over tokens, which these weights turn into the other two.
            length = sample.completion.length
            divisor = {"dapo": mean_length, "grpo": length, "dr_grpo": self.schedule.new_tokens}[
                config.grpo_loss
            ]
            return sample.trajectory(advantage, weights=torch.full([length], mean_length / divisor))

        pairs = zip(groups, advantages, strict=True)
        return [Group.of(list(map(trajectory, group, row))) for group, row in pairs], metrics

    def loss(self, output: Output, examples: Sequence[Trajectory]) -> Loss:
        config, logprobs = self.config, output.logprobs
        rollout = joined(examples, logprobs.device)
        old_logprobs = rollout.old_logprobs if config.grpo_epochs > 1 else logprobs.detach()
        log_ratio, clip = logprobs - old_logprobs, config.grpo_clip or _CLIP
        clipped_ratio = log_ratio
        if config.importance_sampling_level == "sequence":
            parts = log_ratio.split([example.targets for example in examples])
            clipped_ratio = torch.cat([part.mean().expand(len(part)) for part in parts])
        total, clipped = losses.policy_loss(clipped_ratio, rollout.advantages, clip, config.grpo_clip_high)
        weights, sums = losses.importance_weights(
            old_logprobs, rollout.server_logprobs, config.vllm_importance_sampling_cap
        )
        sums["clip_fraction"] = clipped.sum()
        if config.grpo_kl_coef:
            # Without the ratio, this estimate's gradient would be that of the KL the other way round.
            kl = losses.approx_kl(rollout.ref_logprobs - logprobs) * log_ratio.exp()
            total, sums["kl_per_token"] = total + config.grpo_kl_coef * kl, kl.sum()
        return Loss((rollout.weights * weights * total).sum(), sums)

    def after_step(self, means: Mapping[str, float]) -> Metrics:
        if self.config.grpo_kl_coef:
            self.buffer.metrics["kl"] = means["kl_per_token"] * self.buffer.metrics["completion_length"]
        return {}

    def next_stage(self, run: str) -> list[str]:
        kl_coef = self.config.grpo_kl_coef
        return [*super().next_stage(run), *(["--grpo_kl_coef", f"{kl_coef:g}"] if kl_coef else [])]


def _scores(groups: Sequence[Sequence[ScoredCompletion]]) -> torch.Tensor:
    return torch.tensor([[sample.score for sample in group] for group in groups], dtype=torch.float64)


def _is_tied(group: Sequence[ScoredCompletion]) -> bool:
    return len({sample.score for sample in group}) == 1
