"""Defines what `llmtune eval` asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from llmtune.data.examples import Example
from llmtune.rewards import items
from llmtune.rewards.items import Item


class Task(ABC):
    """A task is built for one model before any weights are loaded, so it refuses bad data at once."""

    files: Sequence[Path] = ()  # the files that it reads
    examples: Iterable[Example] = ()  # unless it is a benchmark
    minor: Sequence[str] = ()  # the metrics that only the JSON has, because they would mislead
    runs_baseline_first = False  # the first model of `--compare`

    @abstractmethod
    def run(self) -> Iterator[Item]: ...

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: total / sums["count"] for name, total in sums.items() if name != "count"}

    def metrics(self, done: Sequence[Item]) -> dict[str, float]:
        return items.metrics(done, self.summarise)
