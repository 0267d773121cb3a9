"""Decides which completions share a row of the KV cache, and where each one's tokens go in that row."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from llmtune.data.examples import shared_length
from llmtune.generation.sampling import PartialCompletion

# A query is multiplied with all keys of its row. Up to here that costs less than reading those keys.
_MAX_PER_ROW = 16


@dataclass(frozen=True)
class Row:
    """A row stores its prompts, with each shared prefix once, and then its completions' tokens by turns."""

    completions: Sequence[PartialCompletion]
    shared: Sequence[int]  # the tokens that each prompt has in common with the one before it
    prompt_tokens: int

    @classmethod
    def of(cls, completions: Sequence[PartialCompletion], shared: Sequence[int]) -> "Row":
        shared = [0, *shared[1:]]
        tokens = sum(len(completion.prompt) for completion in completions)
        return cls(completions, shared, tokens - sum(shared))

    @property
    def width(self) -> int:
        """Counts the slots that the row may need. A completion's last token is never read."""
        limit = max(completion.limit for completion in self.completions)
        return self.prompt_tokens + len(self.completions) * (limit - 1)

    def prompt_slots(self) -> list[list[int]]:
        slots, previous, used = [], list[int](), 0
        for completion, shared in zip(self.completions, self.shared, strict=True):
            new = len(completion.prompt) - shared
            slots.append(previous := [*previous[:shared], *range(used, used + new)])
            used += new
        return slots

    def latest_slot(self, sequence: int) -> int:
        step = len(self.completions[sequence].ids) - 1
        return self.prompt_tokens + len(self.completions) * step + sequence


def in_rows(completions: Sequence[PartialCompletion], batch_size: int) -> list[Row]:
    """Returns the rows, widest first. Their number of sequences is the one that makes the cache cheapest."""
    ordered = sorted(completions, key=lambda completion: completion.prompt)
    prompts = [completion.prompt for completion in ordered]
    shared = list(map(shared_length, [[], *prompts], prompts))
    max_per_row, group = min(_MAX_PER_ROW, batch_size), math.gcd(*Counter(map(tuple, prompts)).values())
    # A prompt's samples stay together.
    min_per_row = max(per_row for per_row in range(1, max_per_row + 1) if group % per_row == 0)

    def split(per_row: int) -> list[Row]:
        parts = (slice(start, start + per_row) for start in range(0, len(ordered), per_row))
        rows = [Row.of(ordered[part], shared[part]) for part in parts]
        return sorted(rows, key=lambda row: row.width, reverse=True)

    def cost(rows: list[Row]) -> float:
        """Fuller rows mean more products with hidden keys, and a longer wait until a row is free."""
        return len(rows) * rows[0].width * (1 + sequences_per_row(rows) / _MAX_PER_ROW)

    return min(map(split, range(min_per_row, min(max_per_row, len(ordered)) + 1, min_per_row)), key=cost)


def sequences_per_row(rows: Sequence[Row]) -> int:
    return max(len(row.completions) for row in rows)
