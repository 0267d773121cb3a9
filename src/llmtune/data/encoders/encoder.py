"""Runs a stage's encoder over rows, in one process or several, and keeps the account."""

import itertools
import multiprocessing
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, ClassVar

from llmtune.data.examples import Example
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError

_ROWS_PER_TASK = 256


class Encoder(ABC):
    """How a stage's rows become examples."""

    by_line: ClassVar[bool] = False  # whether each line of a text file is a row

    @property
    def settings(self) -> Mapping[str, Any]:
        """Everything that decides the examples, apart from the rows and the tokenizer. It keys the cache."""
        return {name: getattr(value, "settings", value) for name, value in vars(self).items()}

    @abstractmethod
    def encode(self, row: int, record: Record, report: Report) -> Example | None:
        """Whatever is cut, dropped or changed is noted in `report`. A bad row raises `UsageError`."""

    def arrange(self, examples: Iterator[Example]) -> Iterator[Example]:
        """For a stage whose examples are not one to a row."""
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
    for row, record in records:
        report.rows += 1
        if record.remark:
            report.note(record.remark, record)
            if not record.fields:
                continue
        try:
            if record.problem:
                raise UsageError(record.problem)
            example = encoder.encode(row, record, report)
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
    """In order, and with few tasks under way, since `map` would read all the rows first."""
    # A fork has the libraries loaded, and needs no `__main__` guard in the user's program.
    context = multiprocessing.get_context(
        "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    )
    tasks = iter(lambda: list(itertools.islice(records, _ROWS_PER_TASK)), [])
    pending: deque[Future[tuple[list[Example], Report]]] = deque()
    with ProcessPoolExecutor(workers, context, _Worker.start, (encoder,)) as pool:
        while True:
            for task in itertools.islice(tasks, 2 * workers - len(pending)):
                pending.append(pool.submit(_Worker.encode, task, report.blank()))
            if not pending:
                return
            examples, account = pending.popleft().result()
            report.absorb(account)
            yield from examples


class _Worker:
    encoder: ClassVar[Encoder]

    @classmethod
    def start(cls, encoder: Encoder) -> None:
        cls.encoder = encoder

    @classmethod
    def encode(cls, records: Sequence[tuple[int, Record]], report: Report) -> tuple[list[Example], Report]:
        return list(_encode(cls.encoder, records, report)), report
