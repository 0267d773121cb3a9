"""Prepares the training and evaluation sets of a run."""

import itertools
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy
from transformers import PreTrainedTokenizerBase

from llmtune.core.config.data_options import DataConfig
from llmtune.data.cache import Cache
from llmtune.data.encoders.encoder import Encoder, encode_all
from llmtune.data.examples import digest, to_dataset
from llmtune.data.formats.builders import builders_of
from llmtune.data.formats.columns import named_columns
from llmtune.data.images.ids import without_images
from llmtune.data.images.store import ImageStore
from llmtune.data.readers.sources import Source, open_source
from llmtune.data.report import Report
from llmtune.data.stream import Stream
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError, did_you_mean

logger = logging.getLogger(__name__)

HELD_OUT = "val"
_RECORDS_SEEN = 8  # so that one record with a missing field does not decide for all


def hold_out(
    sets: Sequence[datasets.Dataset], size: float, seed: int
) -> tuple[list[datasets.Dataset], datasets.Dataset]:
    """Splits off the held-out examples. Call it before any is repeated, or one could be on both sides."""
    total = sum(map(len, sets))
    count = int(size) if size >= 1 else max(math.ceil(round(size * total, 6)), 1)
    if count >= total:
        raise UsageError(f"--val_size {size:g} would leave none of the {total} examples to train on.")
    is_held = numpy.zeros(total, bool)
    is_held[random.Random(seed).sample(range(total), count)] = True
    masks = numpy.split(is_held, list(itertools.accumulate(map(len, sets)))[:-1])
    remaining = [
        examples.select(numpy.flatnonzero(~mask), keep_in_memory=True)
        for examples, mask in zip(sets, masks, strict=True)
    ]
    joined = datasets.concatenate_datasets(list(sets))
    return remaining, joined.select(numpy.flatnonzero(is_held), keep_in_memory=True)


def mix(
    sets: Sequence[datasets.Dataset], names: Sequence[str], config: DataConfig, seed: int
) -> datasets.Dataset:
    """Joins the sets. When interleaved, each has exactly its share, spread evenly over an epoch."""
    joined = datasets.concatenate_datasets([examples for examples in sets if len(examples)])
    if not config.interleaves:
        return joined
    if not all(map(len, sets)):
        raise UsageError("--val_size leaves one of the sets no example to interleave. Lower it.")
    weights = config.interleave_probs or [1.0] * len(sets)
    pick = min if config.mix_strategy == "interleave_under" else max
    scale = pick(len(examples) / weight for examples, weight in zip(sets, weights, strict=True))
    generator, first, indices, times = numpy.random.default_rng(seed), 0, [], []
    for examples, name, weight in zip(sets, names, weights, strict=True):
        count = max(round(scale * weight), 1)
        level = logging.WARNING if count < len(examples) else logging.INFO
        logger.log(
            level, "Interleaving takes %d examples an epoch from the %d of %s.", count, len(examples), name
        )
        indices.append(first + numpy.resize(generator.permutation(len(examples)), count))
        times.append((numpy.arange(count) + 0.5) / count)
        first += len(examples)
    return joined.select(
        numpy.concatenate(indices)[numpy.concatenate(times).argsort(kind="stable")], keep_in_memory=True
    )


@dataclass(frozen=True)
class Splits:
    train: datasets.Dataset
    evaluation: dict[str, datasets.Dataset]
    train_reports: list[Report]
    eval_reports: list[Report]
    digests: list[str]  # of the training examples
    stream: Stream | None = None  # then `train` is only the start of it

    @property
    def has_images(self) -> bool:
        return any(report.with_images for report in self.train_reports + self.eval_reports)

    @property
    def first_text(self) -> list[int]:
        """Returns real ids to try a model on."""
        return without_images(self.train[0]["ids"][0])

    @property
    def longest(self) -> int:
        return max(report.longest for report in self.train_reports + self.eval_reports)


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
    training = [cache.load(source) for source in train_sources if not config.streaming]
    evaluation = [cache.load(source) for source in eval_sources]
    mesh.barrier_without_limit()
    for _, report in training + evaluation:
        for warning in report.warnings():
            logger.warning("%s", warning)

    stream, held_out = None, None
    if config.streaming:
        stream, held_out = _start_stream(train_sources, encoder, config, seed, images)
        train, reports, digests = to_dataset(stream.window), stream.reports, [digest(stream.window)]
    else:
        sets, reports = [examples for examples, _ in training], [report for _, report in training]
        if config.val_size:
            sets, held_out = hold_out(sets, config.val_size, seed)
        sets = [_repeated(*arguments, seed) for arguments in zip(sets, train_sources, reports, strict=True)]
        train = mix(sets, [report.name for report in reports], config, seed)
        digests = [report.digest for report in reports]
    require_named_columns(config, [*reports, *(report for _, report in evaluation)])
    eval_sets = ([held_out] if config.val_size else []) + [examples for examples, _ in evaluation]
    named = dict(zip(eval_set_names(config), eval_sets, strict=True))
    return Splits(train, named, reports, [report for _, report in evaluation], digests, stream)


def _repeated(examples: datasets.Dataset, source: Source, report: Report, seed: int) -> datasets.Dataset:
    """Repeats a set that has fewer records than its `num_samples`, each example about equally often."""
    wanted = min(source.samples or 0, source.max_records or math.inf)
    if wanted <= report.records or not len(examples):
        return examples
    report.repeated_to = count = round(len(examples) * wanted / report.records)
    order = numpy.random.default_rng(seed).permutation(len(examples))
    return examples.select(numpy.sort(numpy.resize(order, count)), keep_in_memory=True)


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
) -> tuple[Stream, datasets.Dataset | None]:
    """Opens the stream. It holds out the first records, because a random choice would need all the data."""
    count, held_out = int(config.val_size), None
    scratch = images.open_scratch() if images else None
    if count:
        report = Report(
            name=f"The held-out start of {sources[0].name}", skips_bad_records=config.skip_bad_rows
        )
        records = itertools.islice(sources[0].records(encoder.by_line), count)
        held_out = to_dataset(list(encode_all(encoder, records, report)))
        report.require_examples()
        for warning in report.warnings():
            logger.warning("%s", warning)
    order = None if config.keeps_order else seed
    return Stream(sources, encoder, config.buffer_size, order, count, config.skip_bad_rows, scratch), held_out
