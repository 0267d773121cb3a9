"""Trains a reward model, whose score at the end of a chat is higher for the chosen completion."""

import math
import random
from collections.abc import Mapping, Sequence

import datasets

from llmtune.core.config.stage_options import RmConfig
from llmtune.data.batches import tensor_like
from llmtune.data.encoders.pairs import PairEncoder, ScoredComparison
from llmtune.data.examples import from_row
from llmtune.data.splits import first_record
from llmtune.models.auxiliary import Policy
from llmtune.models.value_head import MeanStd, ValueHead, find_value_head, starting_value_head
from llmtune.models.wrapper import Scores
from llmtune.rl import losses
from llmtune.stages.pairwise import PairStage, by_pair
from llmtune.training.loss import Loss, Metrics, Objective
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Context, Setup

_EXAMPLES_FOR_STATS = 128


class RmStage(PairStage):
    gives_scores = True

    def __init__(self, config: RmConfig, context: Context) -> None:
        super().__init__(config, context)
        if context.source.is_reward_model:
            find_value_head(context.source)
            if not (config.template or context.source.tokenizer.chat_template):
                config = config.replace(template="plain")  # as it is read when it gives scores
        self.preprocessor = context.open_preprocessor(config, first_record(context.data))
        self.encoder = PairEncoder(self.preprocessor, context.cutoff_len)

    def setup(self, policy: Policy) -> Setup:
        head = starting_value_head(policy.scorer.lm, policy.source, self.context.stage)
        return Setup(
            BradleyTerry(self.config, head), policy.scorer.variant(value_head=head, values_only=True)
        )


class BradleyTerry(Objective[ScoredComparison]):
    """The loss is the mean over pairs of -log sigmoid(r_c - r_r - margin) + c (r_c + r_r)^2.

    The scores r [pairs, 2] are the value head's at each chat's last token, and c centres them on zero.
    See Ouyang et al. (2022), https://arxiv.org/abs/2203.02155.
    """

    def __init__(self, config: RmConfig, head: ValueHead) -> None:
        self._centring, self._head = config.center_rewards_coefficient, head

    def units(self, example: ScoredComparison) -> int:
        return len(example.pairs)

    def loss(self, scores: Scores, examples: Sequence[ScoredComparison]) -> Loss:
        rewards = by_pair(scores.end_values, examples)
        margins = tensor_like([example.margin for example in examples for _ in example.pairs], rewards)
        chosen, rejected = rewards.unbind(1)
        total = losses.sigmoid(rewards, margin=margins) + self._centring * (chosen + rejected) ** 2
        per_pair = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "score_mean": rewards.mean(1),
            "score_square": rewards.square().mean(1),
        }
        return Loss(total.sum(), {name: values.sum() for name, values in per_pair.items()}, rewards)

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        metrics = dict(means)
        variance = metrics.pop("score_square") - metrics["score_mean"] ** 2
        return metrics | {"score_std": math.sqrt(max(variance, 0))}

    def finish(self, metrics: Mapping[str, float], train: datasets.Dataset, runtime: Runtime) -> Metrics:
        """Stores the scores' mean and deviation: on the first held-out set, or on some training pairs."""
        if not any(name.endswith("score_std") for name in metrics):
            places = random.Random(0).sample(range(len(train)), min(len(train), _EXAMPLES_FOR_STATS))
            metrics = self.evaluate([[from_row(train[place]) for place in places]], runtime).metrics
        stats = {
            wanted: next(value for name, value in metrics.items() if name.endswith(wanted))
            for wanted in ("score_mean", "score_std")
        }
        self._head.score_stats = MeanStd(*stats.values())
        return stats
