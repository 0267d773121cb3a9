"""The training and evaluation sets of a run."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from llmtune import ranks
from llmtune.config.options import Config
from llmtune.data.arrow import to_dataset
from llmtune.data.cache import Cache
from llmtune.data.encoding import Encoder, encode_all
from llmtune.data.mixing import hold_out, mix
from llmtune.data.naming import named_columns
from llmtune.data.report import Report
from llmtune.data.sequences import digest
from llmtune.data.sources import Source, open_source
from llmtune.data.stream import Stream
from llmtune.errors import UsageError, did_you_mean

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


def first_row(config: Config, by_line: bool = False, for_training: bool = True) -> dict[str, Any]:
    """A look at the data, for choices that must be made before it is tokenized."""
    records = open_source(config.dataset[0], config, for_training).records(by_line)
    return next((record.fields for record in records if record.fields), {})


def prepare_splits(
    config: Config, encoder: Encoder, tokenizer: PreTrainedTokenizerBase, seed: int, began: float
) -> Splits:
    """`began` is when the job did, as a Unix time."""
    # Every source is opened first, so that a wrong name is not reported after a long tokenization.
    train_sources = [open_source(spec, config) for spec in config.dataset]
    eval_sources = [open_source(spec, config, for_training=False) for spec in config.eval_dataset.values()]
    cache = Cache(encoder, tokenizer, config, began)
    training = [cache.load(source) for source in train_sources if not config.streaming]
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
        sets, reports = [examples for examples, _ in training], [report for _, report in training]
        if config.val_size:
            sets, held_out = hold_out(sets, config.val_size, seed)
        train = mix(sets, [report.name for report in reports], config, seed)
        digests = [report.digest for report in reports]
    require_named_columns(config, [*reports, *(report for _, report in evaluation)])
    eval_sets = [held_out] * bool(config.val_size) + [examples for examples, _ in evaluation]
    named = dict(zip(eval_set_names(config), eval_sets, strict=True))
    return Splits(train, named, reports, [report for _, report in evaluation], digests, stream)


def require_named_columns(config: Config, reports: Sequence[Report]) -> None:
    found = list(dict.fromkeys(name for report in reports for name in report.columns + report.unused_columns))
    used = {name for report in reports for name in report.columns}
    for usual, column in named_columns(config).items():
        if column not in found:
            raise UsageError(
                f"--{usual}_column {column} names no column. There are: {', '.join(found)}."
                + did_you_mean(column, found)
            )
        if column not in used and not config.is_online:  # which takes only the prompt of what it is given
            raise UsageError(f"--{usual}_column has no effect on rows of {', '.join(sorted(used))}.")


def _start_stream(
    sources: list[Source], encoder: Encoder, config: Config, seed: int
) -> tuple[Stream, datasets.Dataset | None]:
    """The held-out rows are the first, since a random choice would need all of the data."""
    rows, held_out = int(config.val_size), None
    if rows:
        report = Report(name=f"The held-out start of {sources[0].name}", skips_bad_rows=config.skip_bad_rows)
        records = itertools.islice(sources[0].records(encoder.by_line), rows)
        held_out = to_dataset(list(encode_all(encoder, records, report)))
        report.require_examples()
        for warning in report.warnings():
            logger.warning("%s", warning)
    order = None if config.trainer.get("train_sampling_strategy") == "sequential" else seed
    return Stream(sources, encoder, config.buffer_size, order, rows, config.skip_bad_rows), held_out
