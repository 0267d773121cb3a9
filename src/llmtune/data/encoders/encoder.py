"""Runs a stage's encoder over records, in one process or several, and fills in the report."""

import itertools
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader

from llmtune.data.examples import Example
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError

_RECORDS_PER_TASK = 256


class Encoder(ABC):
    """An encoder turns a stage's records into examples."""

    by_line: ClassVar[bool] = False  # whether each line of a text file is a record

    @property
    def settings(self) -> Mapping[str, Any]:
        """Returns the cache's key: all that decides the examples, apart from the records and tokenizer."""
        return {name: getattr(value, "settings", value) for name, value in vars(self).items()}

    @abstractmethod
    def encode(self, index: int, record: Record, report: Report) -> Example | None:
        """Encodes a record, and notes any cut, drop or change in `report`. A bad one raises `UsageError`."""

    def arrange(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Regroups the examples, for a stage that does not make one for each record."""
        return examples


def encode_all(
    encoder: Encoder, records: Iterable[Record], report: Report, workers: int = 1
) -> Iterator[Example]:
    numbered = enumerate(records)
    made = (
        _in_processes(encoder, numbered, report, workers)
        if workers > 1
        else _encode(encoder, numbered, report)
    )
    for example in encoder.arrange(made):
        report.examples += 1
        report.tokens += example.tokens
        report.targets += example.targets
        report.longest = max(report.longest, *(len(sequence.ids) for sequence in example.sequences))
        yield example


def _encode(encoder: Encoder, records: Iterable[tuple[int, Record]], report: Report) -> Iterator[Example]:
    for index, record in records:
        report.records += 1
        if record.remark:
            report.note(record.remark, record)
            if not record.fields:
                continue
        try:
            if record.problem:
                raise UsageError(record.problem)
            example = encoder.encode(index, record, report)
        except UsageError as error:
            report.reject(record, str(error))
        else:
            if example:
                report.kept += 1
                report.cut += report.last_cut == record.where
                yield example


def _in_processes(
    encoder: Encoder, records: Iterator[tuple[int, Record]], report: Report, workers: int
) -> Iterator[Example]:
    """Uses torch's loader as the pool: it keeps the order, and unlike `map` reads only a few tasks ahead."""
    # A fork has the libraries loaded, and needs no `__main__` guard in the user's program.
    context = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    tasks: Any = iter(lambda: list(itertools.islice(records, _RECORDS_PER_TASK)), [])
    work: Any = _Work(encoder, report.blank())
    pool = DataLoader(
        work,
        batch_sampler=tasks,
        collate_fn=_unchanged,
        num_workers=workers,
        multiprocessing_context=context,
        generator=torch.Generator(),
    )
    for result in pool:
        if isinstance(result, UsageError):
            raise result
        examples, task_report = result
        report.absorb(task_report)
        yield from examples


@dataclass(frozen=True)
class _Work:
    encoder: Encoder
    report: Report

    def __getitems__(self, task: Sequence[tuple[int, Record]]) -> tuple[list[Example], Report] | UsageError:
        report = self.report.blank()
        try:
            return list(_encode(self.encoder, task, report)), report
        except UsageError as error:  # if it were raised, the loader would put a traceback into its message
            return error


def _unchanged(result: Any) -> Any:
    return result
