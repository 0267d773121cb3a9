"""Decides which completions share a row of the KV cache, and where each one's tokens go in that row."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from llmtune.data.examples import shared_length
from llmtune.generation.sampling import PartialCompletion

# A query is multiplied with all keys of its row. Up to here that costs less than reading those keys.
_MOST_SEATS = 16


@dataclass(frozen=True)
class Row:
    """A row stores its prompts, with each shared prefix once, and then its completions' tokens by turns."""

    completions: Sequence[PartialCompletion]
    shared: Sequence[int]  # the tokens that each prompt has in common with the one before it
    prompt_tokens: int

    @classmethod
    def of(cls, completions: Sequence[PartialCompletion], shared: Sequence[int]) -> "Row":
        shared = [0, *shared[1:]]
        return cls(completions, shared, sum(len(each.prompt) for each in completions) - sum(shared))

    @property
    def width(self) -> int:
        """Counts the slots that the row may need. A completion's last token is never read."""
        return self.prompt_tokens + len(self.completions) * (max(each.limit for each in self.completions) - 1)

    def prompt_slots(self) -> list[list[int]]:
        slots, earlier, used = [], list[int](), 0
        for completion, shared in zip(self.completions, self.shared, strict=True):
            new = len(completion.prompt) - shared
            slots.append(earlier := [*earlier[:shared], *range(used, used + new)])
            used += new
        return slots

    def latest_slot(self, seat: int) -> int:
        return self.prompt_tokens + len(self.completions) * (len(self.completions[seat].ids) - 1) + seat


def in_rows(completions: Sequence[PartialCompletion], batch_size: int) -> list[Row]:
    """Returns the rows, widest first. Their number of seats is the one that makes the cache cheapest."""
    ordered = sorted(completions, key=lambda each: each.prompt)
    prompts = [each.prompt for each in ordered]
    shared = list(map(shared_length, [[], *prompts], prompts))
    most, group = min(_MOST_SEATS, batch_size), math.gcd(*Counter(map(tuple, prompts)).values())
    least = max(
        seats for seats in range(1, most + 1) if group % seats == 0
    )  # a prompt's samples stay together

    def with_seats(seats: int) -> list[Row]:
        parts = (slice(start, start + seats) for start in range(0, len(ordered), seats))
        rows = [Row.of(ordered[part], shared[part]) for part in parts]
        return sorted(rows, key=lambda row: row.width, reverse=True)

    def cost(rows: list[Row]) -> float:
        """More seats mean more products with hidden keys, and a longer wait until a row is free."""
        return len(rows) * rows[0].width * (1 + seats_in(rows) / _MOST_SEATS)

    return min(map(with_seats, range(least, min(most, len(ordered)) + 1, least)), key=cost)


def seats_in(rows: Sequence[Row]) -> int:
    return max(len(row.completions) for row in rows)
