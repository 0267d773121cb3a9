"""Trains a reward model, whose score at the end of a chat is higher for the chosen completion."""

import math
import random
from collections.abc import Mapping, Sequence

from llmtune.data.batches import tensor_like
from llmtune.data.encoders.pairs import PairEncoder, ScoredComparison
from llmtune.data.examples import from_row
from llmtune.models.output import Output
from llmtune.models.value_head import MeanStd, find_value_head, starting_value_head
from llmtune.models.wrapper import ModelWrapper
from llmtune.rl import losses
from llmtune.stages.options import RmConfig
from llmtune.stages.pairwise import PairStage, by_pair
from llmtune.training.loss import Loss, Metrics
from llmtune.training.trainer import Trainer

_EXAMPLES_FOR_STATS = 128


class RewardModeling(PairStage):
    """The loss is the mean over pairs of -log sigmoid(r_c - r_r - margin) + c (r_c + r_r)^2.

    The scores r [pairs, 2] are the value head's at each chat's last token, and c centres them on zero.
    See Ouyang et al. (2022), https://arxiv.org/abs/2203.02155.
    """

    Config = RmConfig
    gives_scores = True

    def encoder(self) -> PairEncoder:
        if self.source.is_reward_model:
            find_value_head(self.source)
            if not (self.config.template or self.source.tokenizer.chat_template):
                self.preprocessor = self.open_preprocessor(template="plain")  # as it is read to give scores
        return PairEncoder(self.preprocessor, self.cutoff_len)

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        self._head = starting_value_head(model.lm, self.source, self.config.stage)
        return model.variant(value_head=self._head, gives=None)

    def loss(self, output: Output, examples: Sequence[ScoredComparison]) -> Loss:
        rewards = by_pair(output.end_values, examples)
        margins = tensor_like([example.margin for example in examples for _ in example.pairs], rewards)
        chosen, rejected = rewards.unbind(1)
        centring = self.config.center_rewards_coefficient * (chosen + rejected) ** 2
        per_pair = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "score_mean": rewards.mean(1),
            "score_square": rewards.square().mean(1),
        }
        total = (losses.sigmoid(rewards, margin=margins) + centring).sum()
        return Loss(total, {name: values.sum() for name, values in per_pair.items()}, rewards)

    def metrics(self, means: Mapping[str, float]) -> Metrics:
        metrics = dict(means)
        variance = metrics.pop("score_square") - metrics["score_mean"] ** 2
        return metrics | {"score_std": math.sqrt(max(variance, 0))}

    def finish(self, metrics: Mapping[str, float], trainer: Trainer) -> Metrics:
        """Stores the scores' mean and deviation: on the first held-out set, or on some training pairs."""
        if not any(name.endswith("score_std") for name in metrics):
            train = trainer.plan.data.train
            indices = random.Random(0).sample(range(len(train)), min(len(train), _EXAMPLES_FOR_STATS))
            metrics = self.evaluate([[from_row(train[index]) for index in indices]], trainer).metrics
        stats = {
            wanted: next(value for name, value in metrics.items() if name.endswith(wanted))
            for wanted in ("score_mean", "score_std")
        }
        self._head.score_stats = MeanStd(*stats.values())
        return stats

    def next_stage(self, run: str) -> list[str]:
        start = self.config.model_name_or_path
        policy = start if isinstance(start, str) and not self.source.is_reward_model else "MODEL"
        return [
            "--stage",
            "ppo",
            "--model_name_or_path",
            policy,
            "--reward_model",
            run,
            "--dataset",
            "PROMPTS",
        ]
