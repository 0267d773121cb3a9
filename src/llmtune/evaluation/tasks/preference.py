"""Measures how often a reward model prefers the chosen completion."""

import itertools
from collections.abc import Iterator, Mapping

from llmtune.config.command_options import Request
from llmtune.data.examples import Comparison
from llmtune.evaluation.items import Item
from llmtune.evaluation.tasks.task import Task
from llmtune.serving.model import Model
from llmtune.serving.scoring import Scoring


class PreferenceTask(Task):
    """An item is a whole record, because the pairs of one ranked list are not independent."""

    def __init__(self, request: Request, model: Model) -> None:
        self._work = Scoring(request, model, only_pairs=True)
        self.files = self._work.inputs.files

    def run(self) -> Iterator[Item]:
        for example, scores in itertools.chain.from_iterable(self._work.batches()):
            assert isinstance(example, Comparison)
            margins = [scores[better] - scores[worse] for better, worse in example.pairs]
            sums = {
                "pairs": len(margins),
                "accuracy": sum(each > 0 for each in margins),
                "margin": sum(margins),
            }
            yield Item(f"row {example.index}", sums, {"scores": scores})

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["pairs"] for name in ("accuracy", "margin")}
