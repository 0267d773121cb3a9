"""Prepares the training and evaluation sets of a run."""

import functools
import itertools
import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy
from transformers import PreTrainedTokenizerBase

from llmtune.core.config.data_options import DataConfig
from llmtune.data.cache import Cache
from llmtune.data.duplicates.matches import Matches, Member, find_members
from llmtune.data.encoders.encoder import Encoder, encode_all
from llmtune.data.examples import digest, to_dataset
from llmtune.data.formats.builders import builders_of
from llmtune.data.formats.columns import named_columns
from llmtune.data.images.ids import without_images
from llmtune.data.images.store import ImageStore
from llmtune.data.mixing import Rows, Supply, mix
from llmtune.data.readers.sources import Source, open_source
from llmtune.data.report import Report
from llmtune.data.stream import Stream
from llmtune.data.weighted_stream import WeightedStream
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError, did_you_mean

logger = logging.getLogger(__name__)

HELD_OUT = "val"
_RECORDS_SEEN = 8  # so that one record with a missing field does not decide for all


def hold_out(
    sets: Sequence[datasets.Dataset], size: float, seed: int, alike: Sequence[Member] = ()
) -> tuple[list[Rows], list[datasets.Dataset]]:
    """Returns each set's training rows, and its held-out examples. Records that are `alike` stay together.

    Call it before any example is repeated, or one could be on both sides.
    """
    total, together = sum(map(len, sets)), _positions_of_clusters(sets, alike)
    count, chosen = int(size) if size >= 1 else max(math.ceil(round(size * total, 6)), 1), set[int]()
    for position in random.Random(seed).sample(range(total), min(count, total)):
        if len(chosen) < count:
            chosen.update(together.get(position, [position]))
    if len(chosen) == total:
        raise UsageError(f"--val_size {size:g} would leave none of the {total} examples to train on.")
    is_held = numpy.zeros(total, bool)
    is_held[list(chosen)] = True
    masks = numpy.split(is_held, list(itertools.accumulate(map(len, sets)))[:-1])
    held_out = [
        examples.select(numpy.flatnonzero(mask), keep_in_memory=True)
        for examples, mask in zip(sets, masks, strict=True)
    ]
    return [numpy.flatnonzero(~mask) for mask in masks], held_out


def _positions_of_clusters(sets: Sequence[datasets.Dataset], alike: Sequence[Member]) -> dict[int, list[int]]:
    """Maps an example's position in the joined sets to the positions of all in its cluster."""
    sizes = Counter(member.cluster for member in alike)
    clusters = {
        (member.source, member.record): member.cluster for member in alike if sizes[member.cluster] > 1
    }
    records = ((source, index) for source, examples in enumerate(sets) for index in examples["index"][:])
    positions = defaultdict(list)
    for position, record in enumerate(records if clusters else ()):
        if record in clusters:
            positions[clusters[record]].append(position)
    return {position: cluster for cluster in positions.values() for position in cluster}


@dataclass(frozen=True)
class Splits:
    train: datasets.Dataset
    evaluation: dict[str, datasets.Dataset]
    train_reports: list[Report]
    eval_reports: list[Report]
    digests: list[str]  # of the training examples
    held_out: list[datasets.Dataset]  # from each training set. Joined, they are the first evaluation set.
    supplies: list[Supply]
    matches: Callable[[], Matches]  # searches the records, or reads the result from the cache
    stream: Stream | None = None  # then `train` is only the start of it

    @property
    def has_images(self) -> bool:
        return any(report.with_images for report in self.train_reports + self.eval_reports)

    @property
    def first_text(self) -> list[int]:
        """Returns real ids to try a model on."""
        return without_images(self.train[0]["ids"][0])

    @property
    def held_out_sizes(self) -> dict[str, int]:
        """Counts the held-out examples of each of several training sets, under a name for its metrics."""
        names = [_metric_name(report.name) for report in self.train_reports]
        if len(set(names)) < len(names):
            names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
        return dict(zip(names, map(len, self.held_out), strict=True)) if len(self.held_out) > 1 else {}

    @property
    def longest(self) -> int:
        return max(report.longest for report in self.train_reports + self.eval_reports)


def _metric_name(source: str) -> str:
    """A file goes by its stem, and a glob by its folder."""
    stems = ("_".join(re.findall(r"\w+", part.partition(".")[0])) for part in reversed(Path(source).parts))
    return next(filter(None, stems), "set")


def eval_set_names(config: DataConfig) -> list[str]:
    """Names the evaluation sets, with the held-out examples first. A lone unnamed set is called ""."""
    if not config.val_size:
        return list(config.eval_dataset)
    if HELD_OUT in config.eval_dataset:
        raise UsageError(f"--val_size makes a set called {HELD_OUT}. Give the --eval_dataset another name.")
    return [HELD_OUT, *(name or "set" for name in config.eval_dataset)] if config.eval_dataset else [""]


def first_record(config: DataConfig, by_line: bool = False, for_training: bool = True) -> dict[str, Any]:
    """Returns the fullest of the first records' fields, for choices that must be made before tokenizing."""
    records = open_source(config.dataset[0], config, for_training).records(by_line)
    filled = (record.fields for record in records if record.fields)
    return max(itertools.islice(filled, _RECORDS_SEEN), key=len, default={})


def prepare_splits(
    config: DataConfig,
    encoder: Encoder,
    tokenizer: PreTrainedTokenizerBase,
    seed: int,
    began: float,
    images: ImageStore | None = None,
) -> Splits:
    """Tokenizes and splits the data. `began` is the Unix time at which the job started."""
    # Every source is opened first, so that a wrong name is not reported after a long tokenization.
    train_sources = [open_source(spec, config) for spec in config.dataset]
    eval_sources = [open_source(spec, config, for_training=False) for spec in config.eval_dataset.values()]
    cache = Cache(encoder, tokenizer, config, began, images)
    by_prompt = bool(config.val_size or eval_sources)

    @functools.cache
    def matches() -> Matches:
        if not stream:
            return Matches(cache.members([*train_sources, *eval_sources], by_prompt), len(train_sources))
        starts = [
            replace(source, max_records=report.records + held_out)
            for source, report, held_out in zip(train_sources, stream.reports, stream.held_out, strict=True)
        ]
        return Matches(find_members([*starts, *eval_sources], encoder.by_line, by_prompt), len(starts))

    stream: Stream | None = None
    dropped = matches().dropped() if config.deduplicate else [{}] * len(train_sources)
    cleaned = [
        replace(source, dropped=reasons) for source, reasons in zip(train_sources, dropped, strict=True)
    ]
    training = [cache.load(source) for source in cleaned if not config.streaming]
    evaluation = [cache.load(source) for source in eval_sources]
    mesh.barrier_without_limit()
    for _, report in training + evaluation:
        for warning in report.warnings():
            logger.warning("%s", warning)

    held_out: list[datasets.Dataset] = []
    if config.streaming:
        stream, held_out = _start_stream(train_sources, encoder, config, seed, images)
        train, reports, digests = to_dataset(stream.window), stream.reports, [digest(stream.window)]
        supplies = stream.supplies
    else:
        sets, reports = [examples for examples, _ in training], [report for _, report in training]
        rows = [numpy.arange(len(examples)) for examples in sets]
        if config.val_size:
            alike = matches().remaining() if config.deduplicate else []
            rows, held_out = hold_out(sets, config.val_size, seed, alike)
        rows = [_repeated(*arguments, seed) for arguments in zip(rows, train_sources, reports, strict=True)]
        train, supplies = mix(sets, rows, [report.name for report in reports], config, seed)
        digests = [report.digest for report in reports]
    eval_reports, eval_sets = [report for _, report in evaluation], [examples for examples, _ in evaluation]
    require_named_columns(config, [*reports, *eval_reports])
    if held_out:
        eval_sets.insert(0, datasets.concatenate_datasets([part for part in held_out if len(part)]))
    for part, report in zip(held_out, reports, strict=False):
        if not len(part):
            logger.warning(
                "--val_size holds out nothing of %s, so that set has no evaluation loss.", report.name
            )
    named = dict(zip(eval_set_names(config), eval_sets, strict=True))
    return Splits(train, named, reports, eval_reports, digests, held_out, supplies, matches, stream)


def _repeated(rows: Rows, source: Source, report: Report, seed: int) -> Rows:
    """Repeats a set that has fewer records than its `num_samples`, each example about equally often."""
    wanted = min(source.samples or 0, source.max_records or math.inf)
    if wanted <= report.records or not len(rows):
        return rows
    report.repeated_to = count = round(len(rows) * wanted / report.records)
    return numpy.sort(numpy.resize(numpy.random.default_rng(seed).permutation(rows), count))


def require_named_columns(config: DataConfig, reports: Sequence[Report]) -> None:
    found = list(dict.fromkeys(name for report in reports for name in report.columns + report.unused_columns))
    used = {name for report in reports for name in report.columns}
    named, builders = named_columns(config), builders_of(config)
    for standard in sorted({*named, *builders} - {*config.inherited_columns}):
        flag = f"--{standard}_jinja" if standard in config.jinja else f"--{standard}_column"
        if standard in builders and named.get(standard) not in found:
            names, columns = builders[standard].names, builders[standard].found_in(found)
            names = [name for name in names if name != "input"]  # Alpaca's is optional
        else:
            names, columns = (
                [named[standard]],
                {column: column for column in found if column == named[standard]},
            )
        if missing := next((name for name in names if name not in columns), None):
            raise UsageError(
                f"{flag} {missing} names no column. There are: {', '.join(found)}."
                + did_you_mean(missing, found)
            )
        if not used.issuperset(columns.values()) and not config.reads_only_prompts:
            raise UsageError(f"{flag} has no effect on records of {', '.join(sorted(used))}.")


def _start_stream(
    sources: list[Source], encoder: Encoder, config: DataConfig, seed: int, images: ImageStore | None
) -> tuple[Stream, list[datasets.Dataset]]:
    """Opens the stream. It holds out the first records, because a random choice would need all the data."""
    total, sharers = int(config.val_size), len(sources) if config.interleaves else 1
    counts = [len(range(source, total, sharers)) if source < sharers else 0 for source in range(len(sources))]
    scratch = images.open_scratch() if images else None
    held_out = [_start_of(*pair, encoder, config) for pair in zip(sources, counts, strict=True) if total]
    order = None if config.keeps_order else seed
    arguments = sources, encoder, config.buffer_size, order, counts, config.skip_bad_rows, scratch
    if config.interleaves:
        by_tokens = config.interleave_by == "tokens"
        return WeightedStream(*arguments, weights=config.weights, by_tokens=by_tokens), held_out
    return Stream(*arguments), held_out


def _start_of(source: Source, count: int, encoder: Encoder, config: DataConfig) -> datasets.Dataset:
    report = Report(name=f"The held-out start of {source.name}", skips_bad_records=config.skip_bad_rows)
    examples = list(encode_all(encoder, itertools.islice(source.records(encoder.by_line), count), report))
    if count:
        report.require_examples()
    for warning in report.warnings():
        logger.warning("%s", warning)
    return to_dataset(examples)
