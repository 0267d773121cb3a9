"""Holds what the stages that learn from a chosen and a rejected completion share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llmtune.data.batches import to_device
from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.examples import Comparison
from llmtune.data.splits import first_record
from llmtune.training.stage import Stage


class PairStage(Stage):
    metric_names = ("loss", "accuracy", "margin")
    progress_metrics = ("loss", "accuracy")

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"num_train_epochs": 1}  # a second one mostly learns the pairs by heart

    @cached_property
    def preprocessor(self) -> ChatPreprocessor:
        return self.open_preprocessor(first_record(self.config.for_data()))

    def count(self, example: Comparison) -> int:
        return len(example.pairs)


def by_pair(values: Tensor, examples: Sequence[Comparison]) -> Tensor:
    """Rearranges a value for each sequence as [pairs, 2], with the chosen completion's first."""
    pairs, first = [], 0
    for example in examples:
        pairs += [(first + chosen, first + rejected) for chosen, rejected in example.pairs]
        first += len(example.sequences)
    return values[to_device(torch.tensor(pairs), values.device)]
