"""Decides which examples each step draws."""

import math
from collections.abc import Iterator, Sequence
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


@dataclass(frozen=True)
class RolloutSchedule:
    """A stage draws `batches` steps' worth of examples at once, and passes over them `passes` times."""

    batches: int = 1
    passes: int = 1
    completions: int = 1  # of each prompt
    new_tokens: int = 0  # the most in a completion, or 0 if the stage generates none

    @property
    def steps_per_draw(self) -> int:
        return self.batches * self.passes

    def steps(self, examples: int, step_size: int, drop_last: bool = False) -> int:
        if drop_last:
            return examples // (self.batches * step_size) * self.steps_per_draw
        return math.ceil(examples / step_size) * self.passes


class Steps(Sampler[Sequence[int]]):
    """Gives every rank each whole step, of which it then takes its share.

    So no example is repeated to even out a last batch, and the step's units are known without communication.
    """

    def __init__(self, data: Splits, schedule: RolloutSchedule, args: TrainingArguments) -> None:
        self._data, self._schedule, self._args = data, schedule, args
        self.size = args.per_device_train_batch_size * args.world_size
        in_data = schedule.steps(len(data.train), self.size, args.dataloader_drop_last)
        self.per_epoch = args.max_steps if data.stream else in_data
        self.total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_data)
        self._epoch = self._first = 0
        if data.stream:
            self.loader = _loader(_Streamed(data.stream), self, args, collate=list)
        else:
            self.loader = _loader(data.train, self, args)

    def draws(self, epoch: int, first: int) -> Iterator[list[Example]]:
        """Yields the drawn examples for each step of an epoch, from its step number `first` on."""
        self._epoch, self._first = epoch, first
        return iter(self.loader)

    def __iter__(self) -> Iterator[Sequence[int]]:
        order, size = self._order(), self.size * self._schedule.batches
        for step in range(self._first, self.per_epoch):
            start = step // self._schedule.steps_per_draw * size
            yield order[start : start + size]

    def __len__(self) -> int:
        return self.per_epoch

    def _order(self) -> Sequence[int]:
        args, train = self._args, self._data.train
        if self._data.stream:  # it shuffles itself, and has no end
            return range(self.per_epoch * self.size * self._schedule.batches)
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

    def __getitems__(self, places: Sequence[int]) -> list[Example]:
        return self.stream.take(places[0], len(places))


def evaluation_batches(examples: datasets.Dataset, args: TrainingArguments) -> DataLoader:
    size = args.per_device_eval_batch_size * args.world_size
    return _loader(examples, BatchSampler(range(len(examples)), size, drop_last=False), args)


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
