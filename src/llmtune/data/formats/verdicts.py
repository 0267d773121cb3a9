"""Reads the column that tells which of a record's completions is better."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from llmtune.data.formats.layouts import COMPLETION_COLUMNS
from llmtune.data.formats.values import as_number
from llmtune.data.readers.records import plain_name
from llmtune.errors import UsageError

_STEMS = ("response", "answer", "completion", "output", "conversation", "summary", "human_ref")
# The first column of each pair, with the second and the two suffixes.
_SIDES = {
    f"{stem}{joint}{first}": (f"{stem}{joint}{second}", first, second)
    for first, second in ("01", "12", "ab")
    for stem in _STEMS
    for joint in ("_", "")
}
_WINNER = re.compile(
    r"(better|best|preferred|preference|chosen|choice|winner)(_response|_answer)?(_id|_idx|_index)?"
)
_SIGNED = ("overall_preference", "preference_strength")  # in HelpSteer, below 0 for the first
_TIES = ("tie", "tie (bothbad)", "both_bad", "equal", "draw")


class Verdict(NamedTuple):
    sides: tuple[str, str]  # the completions' columns
    lead: float  # of the first over the second
    columns: list[str]  # that hold the verdict


def winner_column(fields: Mapping[str, Any]) -> str | None:
    others = (name for name in ("safer_response_id", "label") if name in fields)
    return next(filter(_WINNER.fullmatch, fields), None) or next(others, None)


def read_winner(fields: Mapping[str, Any], column: str, names: list[tuple[str, ...]]) -> list[float]:
    """Returns 1 for the completion that the column calls by one of its `names`, and 0 for each other."""
    winner = plain_name(fields[column]).removesuffix(".0")
    merits = [float(winner in aliases) for aliases in names]
    if not any(merits) and winner not in _TIES:
        choices = ", ".join(aliases[0] for aliases in names)
        raise UsageError(
            f"the field {column!r} must name the better completion as {choices} or tie, "
            f"not {fields[column]!r:.60}."
        )
    return merits


def read_verdict(fields: Mapping[str, Any]) -> Verdict | None:
    """Finds two completions in columns such as `response_0` and `response_1`, and which is better."""
    first = next((name for name in fields if name in _SIDES and _SIDES[name][0] in fields), None)
    if not first or not fields.keys().isdisjoint(("rejected", *COMPLETION_COLUMNS)):
        return None
    second, *suffixes = _SIDES[first]
    sides = (first, second)
    if column := next(filter(fields.__contains__, _SIGNED), None):
        return Verdict(sides, -as_number(fields[column], column), [column])
    if first == "human_ref_a" and "labels" in fields:  # in SHP, 1 is for the first
        return Verdict(sides, as_number(fields["labels"], "labels") - 0.5, ["labels"])
    if column := winner_column(fields):
        names = [(suffix, side, f"model_{suffix}") for side, suffix in zip(sides, suffixes, strict=True)]
        wins = read_winner(fields, column, [*names])
        return Verdict(sides, wins[0] - wins[1], [column])
    for stem in ("winner_model", "score", "rating"):
        if fields.keys() >= {*(columns := [f"{stem}_{suffix}" for suffix in suffixes])}:
            scores = [as_number(fields[column], column) for column in columns]
            return Verdict(sides, scores[0] - scores[1], columns)
    return None
