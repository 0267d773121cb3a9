"""Holds what an objective can use while a run trains."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from transformers import TrainerState, TrainingArguments

from llmtune.core import out_of_memory
from llmtune.core.config.stage_options import GenerationOptions
from llmtune.data.batches import share_of_rank
from llmtune.data.examples import Example
from llmtune.distributed import mesh
from llmtune.distributed.sharding import gathered, runnable
from llmtune.models.wrapper import Scorer, Scores

Item = TypeVar("Item", bound=Example)
Result = TypeVar("Result")


@dataclass
class Runtime:
    scorer: Scorer  # the model that is trained
    frozen: Sequence[nn.Module]  # the other models that the stage runs
    budget: int  # tokens in a micro-batch, which goes down if memory runs out
    args: TrainingArguments
    state: TrainerState

    def own_share(self, examples: Sequence[Item]) -> list[Item]:
        return share_of_rank(examples, self.args.process_index, self.args.world_size)

    def spread(self, work: Callable[[list[Item]], list[Result]], examples: Sequence[Item]) -> list[Result]:
        """Has each rank run the models on its share, and returns all the results in the examples' order."""
        by_place = {
            place: each
            for share in mesh.gather(lambda: self._on_share(work, examples))
            for place, each in share.items()
        }
        return [by_place[place] for place in range(len(examples))]

    def keep_on_rank(
        self, work: Callable[[list[Item]], list[Result]], examples: Sequence[Item]
    ) -> dict[int, Result]:
        """Does the same for results that are too large to send. Each rank gets its own, by their places."""
        own: dict[int, Result] = {}
        mesh.gather(lambda: own.update(self._on_share(work, examples)))  # which still shares an error
        return own

    def _on_share(
        self, work: Callable[[list[Item]], list[Result]], examples: Sequence[Item]
    ) -> dict[int, Result]:
        places = {id(example): place for place, example in enumerate(examples)}
        # FSDP needs the same calls on every rank.
        own = list(examples) if self.args.fsdp else self.own_share(examples)
        with (
            runnable(self.scorer, *self.frozen),
            out_of_memory.advising(out_of_memory.for_micro_batches(self.budget)),
        ):
            results = work(own) if own else []
        return {places[id(example)]: result for example, result in zip(own, results, strict=True)}

    def score(self, model: Scorer, examples: Sequence[Example]) -> list[Scores]:
        """Returns each example's scores without gradients, on every rank."""
        return self.spread(lambda own: model.infer(own, self.budget), examples)

    @contextmanager
    def generating(self, options: GenerationOptions) -> Iterator[None]:
        """Under ZeRO-3, makes the model whole for the length of the block, unless that was declined."""
        weights = self.scorer.lm.parameters() if options.ds3_gather_for_generation else []
        remedy = "Add --ds3_gather_for_generation false, so that the model need not fit on one device."
        with out_of_memory.advising(remedy), gathered(weights):
            yield
