"""Runs a stage's encoder over records, in one process or several, and fills in the report."""

import itertools
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader

from llmtune.data.duplicates.content import content_of
from llmtune.data.examples import Example
from llmtune.data.formats.layouts import UnknownLayout
from llmtune.data.formats.tool_text import AS_TEXT, declares_tools
from llmtune.data.readers.records import Record, numbered, texts_in
from llmtune.data.report import Report, TooLong
from llmtune.errors import UsageError, did_you_mean

_RECORDS_PER_TASK, _CHARACTERS_PER_TASK = 256, 1_000_000
_RECORDS_TRIED = 100  # after a bad one, to see whether skipping would leave any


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
    indexed = numbered(records)
    examples = (
        _in_processes(encoder, indexed, report, workers) if workers > 1 else _encode(encoder, indexed, report)
    )
    for example in encoder.arrange(examples):
        report.examples += 1
        report.tokens += example.tokens
        report.targets += example.targets
        report.with_images += example.has_images
        report.longest = max(report.longest, *(len(sequence.ids) for sequence in example.sequences))
        yield example


def _encode(encoder: Encoder, records: Iterator[tuple[int, Record]], report: Report) -> Iterator[Example]:
    for index, record in records:
        report.records += record.is_counted
        try:
            example = _encode_one(encoder, index, record, report)
        except TooLong:
            report.note("were dropped: they are too long, and --drop_long_records is on", record)
        except UsageError as error:
            problem = _in_own_names(error, record)
            if not report.skips_bad_records:
                helps = (
                    report.kept or index >= report.records or _any_is_good(encoder, records, report.blank())
                )
                offer = "\n--skip_bad_rows would leave such records out, and list them." if helps else ""
                raise UsageError(f"{record.where}: {problem}{offer}") from None
            report.skip(record, problem)
        else:
            if example:
                report.kept += record.is_counted
                report.cut += report.last_cut == record.where
                content = content_of(record)
                keys = [content.key, content.prompt_key, content._replace(system="").key]
                yield replace(example, record_keys=[keys])


def _encode_one(encoder: Encoder, index: int, record: Record, report: Report) -> Example | None:
    if record.remark:
        report.note(record.remark, record)
        if not record.fields:
            return None
    if record.problem:
        raise UsageError(record.problem)
    try:
        return encoder.encode(index, record, report)
    except UsageError as error:
        # A system message that explains the tools and the form of a call makes sense to any model.
        if declares_tools(record.fields):
            with suppress(UsageError):
                as_text = replace(record, fields=record.fields | {"tools": AS_TEXT})
                example = encoder.encode(index, as_text, report)
                cause = str(error).partition(". ")[0].partition(" (")[0].rstrip(".")
                report.note_key(f"keep their own tool tags, because {cause}", record)
                return example
        raise


def _any_is_good(encoder: Encoder, records: Iterator[tuple[int, Record]], report: Report) -> bool:
    with suppress(UsageError):  # from a file that cannot be read any further
        for index, record in itertools.islice(records, _RECORDS_TRIED):
            with suppress(UsageError, TooLong):
                if _encode_one(encoder, index, record, report):
                    return True
    return False


def _in_own_names(error: UsageError, record: Record) -> str:
    """Rewrites an error so that it names the record's own columns, and not what they were renamed to."""
    problem = error.problem if isinstance(error, UnknownLayout) else str(error)
    for standard, column in record.names.items():
        problem = problem.replace(f"'{standard}'", f"'{column}'").replace(f"{standard}[", f"{column}[")
    if not isinstance(error, UnknownLayout):
        return problem
    lacks = "".join(f" There is no {name!r}.{did_you_mean(name, record.columns)}" for name in record.absent)
    columns = ", ".join(map(str, record.original)) or "(none)"
    return f"{problem} The columns are: {columns}.{lacks}\n{error.remedy}"


def _tasks(records: Iterator[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
    task, characters = [], 0
    for index, record in records:
        task.append((index, record))
        characters += sum(map(len, texts_in(record.fields)))
        if len(task) == _RECORDS_PER_TASK or characters >= _CHARACTERS_PER_TASK:
            yield task
            task, characters = [], 0
    if task:
        yield task


def _in_processes(
    encoder: Encoder, records: Iterator[tuple[int, Record]], report: Report, workers: int
) -> Iterator[Example]:
    """Uses torch's loader as the pool: it keeps the order, and unlike `map` reads only a few tasks ahead."""
    # A fork has the libraries loaded, and needs no `__main__` guard in the user's program.
    context = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    tasks: Any = _tasks(records)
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
            return list(_encode(self.encoder, iter(task), report)), report
        except UsageError as error:  # if it were raised, the loader would put a traceback into its message
            return error


def _unchanged(result: Any) -> Any:
    return result
