"""What `llmtune eval` asks of a test."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmtune.evaluation import items
from llmtune.evaluation.items import Item


class Task(ABC):
    """It is built for one model before any weights are loaded, and so refuses bad data at once."""

    files: Sequence[Path] = ()  # that it reads

    @abstractmethod
    def run(self) -> Iterator[Item]: ...

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: total / sums["count"] for name, total in sums.items() if name != "count"}

    def figures(self, done: Sequence[Item]) -> dict[str, float]:
        return items.figures(done, self.summarise)
