"""What the stages that learn from a better and a worse answer share."""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from llmtune.config.options import Config
from llmtune.data.batches import to_device
from llmtune.data.examples import Example
from llmtune.models.loading.source import ModelSource
from llmtune.models.scorer import Scores
from llmtune.training.stage import Stage

_PAIRS_SHOWN = 512


class PairStage(Stage):
    metric_names = ("loss", "accuracy", "margin")
    headline = ("loss", "accuracy")

    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        # The latest rewards, for the report.
        self._trained, self._held_out = (deque[list[float]](maxlen=_PAIRS_SHOWN) for _ in range(2))
        self._held_out_at: int | None = None

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        # A second epoch mostly learns the pairs by heart.
        return super().defaults(config) | {"num_train_epochs": 1}

    @abstractmethod
    def rewards(self, scores: Scores, examples: Sequence[Example]) -> Tensor:
        """[pairs, 2]: of the better answer, and of the worse."""

    def units(self, example: Example) -> int:
        return len(example.extras["pairs"])

    def observe(self, scores: Scores, examples: Sequence[Example], held_out_at: int | None = None) -> None:
        if held_out_at not in (None, self._held_out_at):
            self._held_out.clear()
            self._held_out_at = held_out_at
        (self._trained if held_out_at is None else self._held_out).extend(
            self.rewards(scores, examples).tolist()
        )

    def distributions(self) -> dict[str, dict[str, list[float]]]:
        kept = {
            "scores of the last pairs trained on": self._trained,
            f"scores of held-out pairs at step {self._held_out_at}": self._held_out,
        }
        return {
            title: {"chosen": [pair[0] for pair in pairs], "rejected": [pair[1] for pair in pairs]}
            for title, pairs in kept.items()
            if pairs
        }

    def state(self) -> dict[str, Any]:
        return {"trained": list(self._trained), "held_out": list(self._held_out), "at": self._held_out_at}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._trained.extend(state.get("trained", ()))
        self._held_out.extend(state.get("held_out", ()))
        self._held_out_at = state.get("at")


def by_pair(values: Tensor, examples: Sequence[Example]) -> Tensor:
    """From a value for each sequence to [pairs, 2]."""
    pairs, first = [], 0
    for example in examples:
        pairs += [(first + better, first + worse) for better, worse in example.extras["pairs"]]
        first += len(example.sequences)
    return values[to_device(torch.tensor(pairs), values.device)]
