"""The training and evaluation sets of a run."""

import logging
import math
import random
from dataclasses import dataclass
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from llmtune.config.options import Config
from llmtune.data.cache import Cache
from llmtune.data.report import Report
from llmtune.data.sequences import Encoder
from llmtune.data.sources import EVAL_SPLITS, TRAIN_SPLITS, open_source
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)

HELD_OUT = "val"


@dataclass(frozen=True)
class Splits:
    train: datasets.Dataset
    evaluation: dict[str, datasets.Dataset]
    train_reports: list[Report]
    eval_reports: list[Report]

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
    source = open_source(config.dataset[0], TRAIN_SPLITS, config.cache_dir, config.trainer.get("hub_token"))
    return next((record.fields for record in source.records(by_line)), {})


def prepare_splits(config: Config, encoder: Encoder, tokenizer: PreTrainedTokenizerBase, seed: int) -> Splits:
    access = config.cache_dir, config.trainer.get("hub_token")
    # Every source is opened first, so that a wrong name is not reported after a long tokenization.
    train_sources = [open_source(spec, TRAIN_SPLITS, *access) for spec in config.dataset]
    eval_sources = [open_source(spec, EVAL_SPLITS, *access) for spec in config.eval_dataset.values()]
    cache = Cache(encoder, tokenizer, config.cache_dir, config.overwrite_cache)
    training = [cache.load(source, config.max_samples) for source in train_sources]
    evaluation = [cache.load(source) for source in eval_sources]
    for _, report in training + evaluation:
        for warning in report.warnings():
            logger.warning("%s", warning)

    train = datasets.concatenate_datasets([examples for examples, _ in training])
    eval_sets = [examples for examples, _ in evaluation]
    if config.val_size:
        train, held_out = _hold_out(train, config.val_size, seed)
        eval_sets.insert(0, held_out)
    return Splits(
        train,
        dict(zip(eval_set_names(config), eval_sets, strict=True)),
        [report for _, report in training],
        [report for _, report in evaluation],
    )


def _hold_out(
    examples: datasets.Dataset, size: float, seed: int
) -> tuple[datasets.Dataset, datasets.Dataset]:
    count = int(size) if size >= 1 else max(math.ceil(round(size * len(examples), 6)), 1)
    if count >= len(examples):
        raise UsageError(f"--val_size {size:g} would leave none of the {len(examples)} examples to train on.")
    held_out = set(random.Random(seed).sample(range(len(examples)), count))
    kept = [index for index in range(len(examples)) if index not in held_out]
    return examples.select(kept, keep_in_memory=True), examples.select(sorted(held_out), keep_in_memory=True)
