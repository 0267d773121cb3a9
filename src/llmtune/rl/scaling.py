"""Puts scores from any source on one scale, so that one KL coefficient suits them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llmtune.models.value_head import Spread


@dataclass
class RunningSpread:
    """The mean and standard deviation of every score so far, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, scores: Sequence[float]) -> Spread:
        for score in scores:
            self.count += 1
            departure = score - self.mean
            self.mean += departure / self.count
            self.squares += departure * (score - self.mean)
        return Spread(self.mean, math.sqrt(self.squares / self.count))


def normalise(scores: Sequence[float], spread: Spread) -> list[float]:
    return [(score - spread.mean) / (spread.std or 1.0) for score in scores]
