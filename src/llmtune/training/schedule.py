"""Decides which examples each step trains on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import torch
from torch.utils.data import BatchSampler, DataLoader, Sampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices

from llmtune.data.examples import Example, to_examples
from llmtune.data.splits import Splits
from llmtune.data.stream import Stream
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError

OnTaken = Callable[[list[Example]], None]


@dataclass(frozen=True)
class RolloutSchedule:
    """A stage takes the examples of `minibatches` steps at once, and passes over them `epochs` times."""

    minibatches: int = 1
    epochs: int = 1
    completions: int = 1  # of each prompt
    new_tokens: int = 0  # the most in a completion, or 0 if the stage generates none

    @property
    def updates_per_rollout(self) -> int:
        return self.minibatches * self.epochs

    def steps(self, examples: int, batch_size: int, drop_last: bool = False) -> int:
        if drop_last:
            return examples // (self.minibatches * batch_size) * self.updates_per_rollout
        return math.ceil(examples / batch_size) * self.epochs


class EpochData:
    """Yields what is left of an epoch: a batch of examples at a time, or the prompts of a rollout."""

    def __init__(
        self, loader: DataLoader, updates_per_rollout: int, done: int, global_step: int, on_taken: OnTaken
    ) -> None:
        self._items, self._updates, self._on_taken = iter(loader), updates_per_rollout, on_taken
        self._upcoming: list[Example] | None = None
        self._taken = done // updates_per_rollout
        self._epoch_began_at = global_step - done

    def __iter__(self) -> Iterator[list[Any]]:
        while examples := self._upcoming or next(self._items, None):
            self._upcoming, self._taken = None, self._taken + 1
            self._on_taken(examples)
            yield examples

    @property
    def first_step(self) -> int:
        """Counts the steps before the examples that were yielded last. It is the same after a resume."""
        return self._epoch_began_at + (self._taken - 1) * self._updates

    def peek(self, step: int) -> list[Example] | None:
        """Returns the next rollout's prompts, if this step of the epoch is the last before it."""
        if (step + 1) % self._updates == 0:
            self._upcoming = next(self._items, None)
        return self._upcoming

    def checked(self, batch: Sequence[Example] | None, step: int) -> Sequence[Example]:
        """A resumed run finds its place in the data from the step, so a stage must keep to its schedule."""
        if batch is None or self._taken - 1 != step // self._updates:
            raise UsageError(
                f"The stage's `batches` must yield {self._updates} for each item of `data`, as its "
                "`schedule` says. Change one of the two."
            )
        return batch


class Steps(Sampler[Sequence[int]]):
    """Gives every rank each whole batch, of which it then takes its shard.

    So no example is repeated to even out a last batch, and a batch's count is known without communication.
    """

    def __init__(self, data: Splits, schedule: RolloutSchedule, args: TrainingArguments, size: int) -> None:
        self._data, self._schedule, self._args = data, schedule, args
        self.size = size
        in_data = schedule.steps(len(data.train), self.size, args.dataloader_drop_last)
        self.per_epoch = args.max_steps if data.stream else in_data
        self.total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_data)
        self._epoch = self._done = 0
        if data.stream:
            self.loader = _loader(_Streamed(data.stream), self, args, collate=list)
        else:
            self.loader = _loader(data.train, self, args)

    @property
    def examples(self) -> float:
        """Counts the examples that the whole run takes from the data, with their repeats."""
        if self._data.stream or self._args.dataloader_drop_last:
            return self.total * self.size / self._schedule.epochs
        epochs, steps = divmod(self.total, self.per_epoch)
        return epochs * len(self._data.train) + steps * self.size / self._schedule.epochs

    def epoch(self, number: int, done: int, global_step: int, on_taken: OnTaken) -> EpochData:
        """Returns an epoch's data, from the examples that its step number `done` trains on."""
        self._epoch, self._done = number, done
        return EpochData(self.loader, self._schedule.updates_per_rollout, done, global_step, on_taken)

    def __iter__(self) -> Iterator[Sequence[int]]:
        order, size = self._order(), self.size * self._schedule.minibatches
        for index in range(self._done // self._schedule.updates_per_rollout, len(self)):
            yield order[index * size : (index + 1) * size]

    def __len__(self) -> int:
        return math.ceil(self.per_epoch / self._schedule.updates_per_rollout)

    def _order(self) -> Sequence[int]:
        args, train = self._args, self._data.train
        if self._data.stream:  # it shuffles itself, and has no end
            return range(self.per_epoch * self.size * self._schedule.minibatches)
        if args.train_sampling_strategy == "sequential":
            return range(len(train))
        generator = torch.Generator().manual_seed(data_seed(args) + self._epoch)
        if args.train_sampling_strategy == "group_by_length":
            size = args.per_device_train_batch_size
            return get_length_grouped_indices(train["length"][:], size, generator=generator)
        return torch.randperm(len(train), generator=generator).tolist()


@dataclass(frozen=True)
class _Streamed:
    stream: Stream

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        return self.stream.take(indices[0], len(indices))


def evaluation_batches(
    examples: datasets.Dataset, sizes: Mapping[str, int], args: TrainingArguments
) -> tuple[DataLoader, dict[str, slice]]:
    """If the examples are of several sets, with these `sizes`, it also returns each one's batches."""
    size, batches, spans, start = args.per_device_eval_batch_size * mesh.size, list[list[int]](), {}, 0
    for name, count in (sizes or {"": len(examples)}).items():
        first = len(batches)
        batches += BatchSampler(range(start, start + count), size, drop_last=False)
        start += count
        if sizes and count:
            spans[name] = slice(first, len(batches))
    return _loader(examples, batches, args), spans


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def _loader(data: Any, batches: Any, args: TrainingArguments, collate: Any = to_examples) -> DataLoader:
    return DataLoader(
        data,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=args.dataloader_num_workers,
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        generator=torch.Generator(),  # or each epoch would draw on the one that dropout resumes from
    )
