"""Measures how often a reward model prefers the chosen completion."""

import itertools
from collections.abc import Iterator, Mapping

from llmtune.commands.evaluation.tasks.task import Task
from llmtune.commands.inference.model import Model
from llmtune.commands.inference.scoring import Scoring
from llmtune.core.config.command_options import Request
from llmtune.data.examples import Comparison, shared_length
from llmtune.data.images.ids import without_images
from llmtune.rewards.items import Case, Item


class PreferenceTask(Task):
    """An item is a whole record, because the pairs of one ranked list are not independent."""

    def __init__(self, request: Request, model: Model) -> None:
        self._work = Scoring(request, model)
        self._inputs = self._work.read_inputs(only_pairs=True)
        self.files, self._tokenizer = self._inputs.files, model.source.tokenizer
        self.examples = self._inputs

    def run(self) -> Iterator[Item]:
        for example, scores in itertools.chain.from_iterable(self._work.batches(self._inputs)):
            assert isinstance(example, Comparison)
            margins = [scores[better] - scores[worse] for better, worse in example.pairs]
            sums = {
                "pairs": len(margins),
                "accuracy": sum(margin > 0 for margin in margins),
                "margin": sum(margins),
            }
            yield Item(f"row {example.index}", sums, {"scores": scores}, case=self._case(example, margins))

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["pairs"] for name in ("accuracy", "margin")}

    def _case(self, example: Comparison, margins: list[float]) -> Case:
        """Shows the pair with the lowest margin. Its chosen completion is the reference."""
        margin, pair = min(zip(margins, example.pairs, strict=True))
        chosen, rejected = (without_images(example.sequences[index].ids) for index in pair)
        start = shared_length(chosen, rejected)
        prompt, *texts = self._tokenizer.decode(
            [chosen[:start], chosen[start:], rejected[start:]], skip_special_tokens=True
        )
        failure = None if margin > 0 else f"The rejected completion scores {-margin:.3g} higher."
        return Case(prompt, texts[0], texts[1], margin, failure)
