"""What a stage can use once the weights are loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from transformers import TrainingArguments

from llmtune.config.stage_options import GenerationOptions
from llmtune.data.batches import share_of_rank
from llmtune.data.examples import Example
from llmtune.distributed import ranks
from llmtune.distributed.sharding import gathered, runnable
from llmtune.models.scorer import Scorer
from llmtune.training import memory

Result = TypeVar("Result")


@dataclass
class Runtime:
    scorer: Scorer
    frozen: Sequence[nn.Module]  # the other models that the stage runs
    budget: int  # tokens in a row
    args: TrainingArguments

    def own_share(self, examples: Sequence[Example]) -> list[Example]:
        return share_of_rank(examples, self.args.process_index, self.args.world_size)

    @contextmanager
    def generating(self, options: GenerationOptions) -> Iterator[None]:
        """Under ZeRO-3 the model is whole in here, unless that was declined."""
        weights = self.scorer.lm.parameters() if options.ds3_gather_for_generation else []
        remedy = "Add --ds3_gather_for_generation false, so that the model need not fit on one device."
        with memory.advising(remedy), gathered(weights):
            yield

    def spread(
        self, work: Callable[[list[Example]], list[Result]], examples: Sequence[Example]
    ) -> list[Result]:
        """Each rank runs the models on its share, and gets all the results, in the examples' order."""
        places = {id(example): place for place, example in enumerate(examples)}
        # FSDP needs the same calls on every rank.
        own = list(examples) if self.args.fsdp else self.own_share(examples)

        def work_on_share() -> dict[int, Result]:
            with runnable(self.scorer, *self.frozen), memory.advising(memory.for_rows(self.budget)):
                results = work(own) if own else []
            return {places[id(example)]: result for example, result in zip(own, results, strict=True)}

        by_place = {place: each for share in ranks.gather(work_on_share) for place, each in share.items()}
        return [by_place[place] for place in range(len(examples))]
