"""Which examples the steps of an epoch draw on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch.utils.data import BatchSampler, Sampler


@dataclass(frozen=True)
class RolloutSchedule:
    """A stage draws `batches` steps' worth of examples at once, and passes over them `passes` times."""

    batches: int = 1
    passes: int = 1

    @property
    def steps_per_draw(self) -> int:
        return self.batches * self.passes

    def steps(self, examples: int, step_size: int, drop_last: bool = False) -> int:
        if drop_last:
            return examples // (self.batches * step_size) * self.steps_per_draw
        return math.ceil(examples / step_size) * self.passes


class StepSampler(BatchSampler):
    """Yields a draw's indices once for each step that it feeds, for the Trainer to count and resume."""

    def __init__(self, sampler: Sampler, step_size: int, pace: RolloutSchedule, drop_last: bool) -> None:
        super().__init__(sampler, step_size * pace.batches, drop_last)
        self._step_size, self._pace = step_size, pace

    def __iter__(self) -> Iterator[list[int]]:
        for draw in super().__iter__():
            yield from [draw] * self._pace.steps(len(draw), self._step_size)

    def __len__(self) -> int:
        return self._pace.steps(len(self.sampler), self._step_size, self.drop_last)  # type: ignore[arg-type]
