"""The training and evaluation sets of a run."""

import itertools
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from llmtune import ranks
from llmtune.config.options import Config
from llmtune.data.cache import Cache, to_dataset
from llmtune.data.files import is_read_whole
from llmtune.data.report import Report
from llmtune.data.sequences import Encoder, counted, digest
from llmtune.data.sources import EVAL_SPLITS, TRAIN_SPLITS, Files, Source, open_source
from llmtune.data.stream import Stream
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)

HELD_OUT = "val"


@dataclass(frozen=True)
class Splits:
    train: datasets.Dataset
    evaluation: dict[str, datasets.Dataset]
    train_reports: list[Report]
    eval_reports: list[Report]
    digests: list[str]  # of the training examples
    stream: Stream | None = None  # then `train` is only the start of it

    @property
    def longest(self) -> int:
        return max(report.longest for report in self.train_reports + self.eval_reports)


def eval_set_names(config: Config) -> list[str]:
    """The held-out examples come first. A lone set without a name is called ""."""
    if not config.val_size:
        return list(config.eval_dataset)
    if HELD_OUT in config.eval_dataset:
        raise UsageError(f"--val_size makes a set called {HELD_OUT}. Give the --eval_dataset another name.")
    return [HELD_OUT, *(name or "set" for name in config.eval_dataset)] if config.eval_dataset else [""]


def first_row(config: Config, by_line: bool = False) -> dict[str, Any]:
    """A look at the training data, for choices that must be made before it is tokenized."""
    source = _open(config.dataset[0], TRAIN_SPLITS, config, config.streaming)
    return next((record.fields for record in source.records(by_line)), {})


def prepare_splits(
    config: Config, encoder: Encoder, tokenizer: PreTrainedTokenizerBase, seed: int, began: float
) -> Splits:
    """`began` is when the job did, as a Unix time."""
    # Every source is opened first, so that a wrong name is not reported after a long tokenization.
    train_sources = [_open(spec, TRAIN_SPLITS, config, config.streaming) for spec in config.dataset]
    eval_sources = [_open(spec, EVAL_SPLITS, config) for spec in config.eval_dataset.values()]
    cache = Cache(encoder, tokenizer, config.cache_dir, stale_before=began * config.overwrite_cache)
    training = [cache.load(source, config.max_samples) for source in train_sources if not config.streaming]
    evaluation = [cache.load(source) for source in eval_sources]
    ranks.wait_without_limit()
    for _, report in training + evaluation:
        for warning in report.warnings():
            logger.warning("%s", warning)

    stream, held_out = None, None
    if config.streaming:
        stream, held_out = _start_stream(train_sources, encoder, config, seed)
        train, reports, digests = to_dataset(stream.window), stream.reports, [digest(stream.window)]
    else:
        train = datasets.concatenate_datasets([examples for examples, _ in training])
        reports, digests = [report for _, report in training], [report.digest for _, report in training]
        if config.val_size:
            train, held_out = _hold_out(train, config.val_size, seed)
    eval_sets = [held_out] * bool(config.val_size) + [examples for examples, _ in evaluation]
    named = dict(zip(eval_set_names(config), eval_sets, strict=True))
    return Splits(train, named, reports, [report for _, report in evaluation], digests, stream)


def _open(spec: Any, splits: Sequence[str], config: Config, streaming: bool = False) -> Source:
    return open_source(spec, splits, config.cache_dir, config.hub_token, streaming)


def _start_stream(
    sources: list[Source], encoder: Encoder, config: Config, seed: int
) -> tuple[Stream, datasets.Dataset | None]:
    """The held-out rows are the first, since a random choice would need all of the data."""
    for path in (path for source in sources if isinstance(source, Files) for path in source.paths):
        if is_read_whole(path):
            logger.warning("%s is one JSON array, so it is read into memory whole. JSON Lines is not.", path)
    rows, held_out = int(config.val_size), None
    if rows:
        report = Report(name=f"The held-out start of {sources[0].name}")
        records = itertools.islice(sources[0].records(encoder.by_line), rows)
        held_out = to_dataset(list(counted(encoder, records, report)))
        report.require_examples()
        for warning in report.warnings():
            logger.warning("%s", warning)
    in_order = config.trainer.get("train_sampling_strategy") == "sequential"
    return Stream(
        sources, encoder, config.buffer_size, None if in_order else seed, rows, config.max_samples
    ), held_out


def _hold_out(
    examples: datasets.Dataset, size: float, seed: int
) -> tuple[datasets.Dataset, datasets.Dataset]:
    count = int(size) if size >= 1 else max(math.ceil(round(size * len(examples), 6)), 1)
    if count >= len(examples):
        raise UsageError(f"--val_size {size:g} would leave none of the {len(examples)} examples to train on.")
    held_out = set(random.Random(seed).sample(range(len(examples)), count))
    kept = [index for index in range(len(examples)) if index not in held_out]
    return examples.select(kept, keep_in_memory=True), examples.select(sorted(held_out), keep_in_memory=True)
