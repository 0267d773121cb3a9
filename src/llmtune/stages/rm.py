"""Reward modelling: a score at the end of each answer, which should be higher for the better one."""

import math
import random
from collections.abc import Mapping, Sequence

import datasets
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.batches import tensor_like
from llmtune.data.encoders.pairs import PairEncoder
from llmtune.data.examples import Example, to_examples
from llmtune.data.splits import first_row
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scorer, Scores
from llmtune.models.value_head import MeanStd, find_value_head, starting_value_head
from llmtune.stages.pairwise import PairStage, by_pair
from llmtune.training.stage import Loss

_ROWS_FOR_SPREAD = 128


class RewardModelling(PairStage):
    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        if source.stage == "rm":
            find_value_head(source, config)
        self.encoder = PairEncoder(self.use_template(first_row(config)), self.cutoff_len)
        self.closing = self.encoder.shaper.renderer.closing

    def equip(self, scorer: Scorer) -> list[nn.Module]:
        scorer.value_head = starting_value_head(scorer.lm, self.source, self.config)
        scorer.value_head.spread, scorer.values_only = None, True
        return []

    def rewards(self, scores: Scores, examples: Sequence[Example]) -> Tensor:
        return by_pair(scores.end_values, examples)

    def loss(self, scores: Scores, examples: Sequence[Example]) -> Loss:
        rewards = self.rewards(scores, examples)
        margins = [example.extras["margin"] for example in examples for _ in example.extras["pairs"]]
        chosen, rejected = rewards.unbind(1)
        losses = -logsigmoid(chosen - rejected - tensor_like(margins, rewards))
        losses = losses + self.config.center_rewards_coefficient * (chosen + rejected) ** 2
        tallies = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "score_mean": rewards.mean(1),
            "score_square": rewards.square().mean(1),
        }
        return Loss(losses.sum(), {name: values.sum() for name, values in tallies.items()})

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        figures = dict(means)
        variance = figures.pop("score_square") - figures["score_mean"] ** 2
        return figures | {"score_std": math.sqrt(max(variance, 0))}

    def finish(
        self, train: datasets.Dataset, state: TrainerState, metrics: Mapping[str, float]
    ) -> dict[str, float]:
        """Stores the spread of the scores: on the first held-out set, or else on some training pairs."""
        if not any(name.endswith("score_std") for name in metrics):
            rows = random.Random(0).sample(range(len(train)), min(len(train), _ROWS_FOR_SPREAD))
            metrics = self.evaluate([to_examples([train[row] for row in rows])], state)
            self._held_out.clear()  # they were no such pairs
        spread = {
            figure: next(value for name, value in metrics.items() if name.endswith(figure))
            for figure in ("score_mean", "score_std")
        }
        assert self.runtime.scorer.value_head is not None
        self.runtime.scorer.value_head.spread = MeanStd(*spread.values())
        return spread

    def next_command(self, run: str) -> list[str]:
        start = self.config.model_name_or_path
        policy = start if isinstance(start, str) and self.source.stage != "rm" else "MODEL"
        models = ["--model_name_or_path", policy, "--reward_model", run]
        return ["--stage", "ppo", *models, "--dataset", "PROMPTS"]
