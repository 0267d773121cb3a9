"""Reads the records that a command runs on. All are checked before any weights load, but none is kept."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llmtune.core import console
from llmtune.core.config.data_options import DataConfig
from llmtune.data.encoders.encoder import Encoder, encode_all
from llmtune.data.examples import Example, digest
from llmtune.data.readers.sources import Source, open_source
from llmtune.data.report import Report
from llmtune.data.splits import require_named_columns

logger = logging.getLogger(__name__)


def dataset_names(specs: Iterable[Any]) -> list[str]:
    return [Path(spec).name if isinstance(spec, str) else "data in memory" for spec in specs]


class Inputs:
    def __init__(self, config: DataConfig, encoder: Encoder) -> None:
        self._config, self._encoder = config, encoder
        self._sources = [open_source(spec, config, for_training=False) for spec in config.dataset]
        self._reports = [
            Report(name=source.name, skips_bad_records=config.skip_bad_rows) for source in self._sources
        ]
        self.digest = ""
        for source, report in zip(self._sources, self._reports, strict=True):
            self.digest = digest(self._encode(source, report), self.digest)
            report.require_examples()
            for warning in report.warnings():
                logger.warning("%s", warning)
        require_named_columns(config, self._reports)
        self.count = sum(report.records for report in self._reports)  # including those that gave no example
        self._examples = sum(report.examples for report in self._reports)
        self.longest = max(report.longest for report in self._reports)
        self.has_images = any(report.with_images for report in self._reports)
        self.files = [path for source in self._sources for path in source.paths]

    def __iter__(self) -> Iterator[Any]:
        """Yields the examples. Their `index` keeps counting from one data set to the next."""
        first = 0
        for source, report in zip(self._sources, self._reports, strict=True):
            for example in self._encode(source, report.blank()):
                yield replace(example, index=first + example.index)
            first += report.records

    def batches(self, size: int, start: int = 0, shows_progress: bool = True) -> Iterator[list[Any]]:
        """Leaves out the records before the index `start`."""
        examples = console.counting(self, self._examples) if shows_progress else iter(self)
        examples = itertools.dropwhile(lambda example: example.index < start, examples)
        return iter(lambda: list(itertools.islice(examples, size)), [])

    def start_progress(self, start: int, repeats: int) -> Callable[[], object]:
        """Shows a progress bar, and returns a function to call `repeats` times for each example."""
        total = repeats * min(self._examples, self.count - start)
        advance = partial(next, console.counting(range(total), total), None)
        advance()
        return advance

    def __str__(self) -> str:
        return "\n".join(report.summary("with a label") for report in self._reports)

    def _encode(self, source: Source, report: Report) -> Iterator[Example]:
        workers = self._config.preprocessing_num_workers or 1
        return encode_all(self._encoder, source.records(self._encoder.by_line), report, workers)
