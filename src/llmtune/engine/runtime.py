"""What a stage can use once the weights are loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from accelerate.utils import gather_object
from transformers import TrainingArguments

from llmtune.data.packing import share_of_rank
from llmtune.data.sequences import Example
from llmtune.errors import UsageError
from llmtune.models.scorer import Scorer

Result = TypeVar("Result")


@dataclass(frozen=True)
class Runtime:
    scorer: Scorer
    budget: int  # tokens in a row
    args: TrainingArguments

    def own_share(self, examples: Sequence[Example]) -> list[Example]:
        return share_of_rank(examples, self.args.process_index, self.args.world_size)

    def spread(
        self, work: Callable[[list[Example]], list[Result]], examples: Sequence[Example]
    ) -> list[Result]:
        """Each rank works on its share, and every rank gets all the results, in the examples' order."""
        places = {id(example): place for place, example in enumerate(examples)}
        own = self.own_share(examples)
        found: list[tuple[int, Result] | UsageError]
        try:
            results = work(own) if own else []
            found = [(places[id(example)], result) for example, result in zip(own, results, strict=True)]
        except UsageError as error:
            found = [error]  # the other ranks would wait for this one, and only the first prints
        by_place = {}
        for item in gather_object(found):
            if isinstance(item, UsageError):
                raise item
            by_place[item[0]] = item[1]
        return [by_place[place] for place in range(len(examples))]
