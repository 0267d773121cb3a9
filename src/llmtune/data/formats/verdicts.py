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
_SIGNED_SIDES = ("response_1", "response1")
_TIES = ("tie", "tie (bothbad)", "both_bad", "equal", "draw")


class Verdict(NamedTuple):
    sides: tuple[str, str]  # the completions' columns
    lead: float  # of the first over the second
    columns: list[str]  # that hold the verdict
    remark: str | None = None  # for the report, if the columns could have been meant otherwise


def winner_columns(fields: Mapping[str, Any]) -> list[str]:
    """Lists the columns that may name the better completion, with the likeliest first."""
    others = (name for name in ("safer_response_id", "label") if name in fields)
    return [*filter(_WINNER.fullmatch, fields), *others]


def names_a_winner(value: Any, names: list[tuple[str, ...]]) -> bool:
    return any(_as_name(value) in aliases for aliases in (*names, _TIES))


def _as_name(value: Any) -> str:
    return plain_name(value).removesuffix(".0")


def read_winner(fields: Mapping[str, Any], column: str, names: list[tuple[str, ...]]) -> list[float]:
    """Returns 1 for the completion that the column calls by one of its `names`, and 0 for each other."""
    if not names_a_winner(fields[column], names):
        choices = ", ".join(aliases[0] for aliases in names)
        raise UsageError(
            f"the field {column!r} must name the better completion as {choices} or tie, "
            f"not {fields[column]!r:.60}."
        )
    return [float(_as_name(fields[column]) in aliases) for aliases in names]


def read_verdict(fields: Mapping[str, Any]) -> Verdict | None:
    """Finds two completions in columns such as `response_0` and `response_1`, and which is better."""
    first = next((name for name in fields if name in _SIDES and _SIDES[name][0] in fields), None)
    if not first or not fields.keys().isdisjoint(("rejected", *COMPLETION_COLUMNS)):
        return None
    second, *suffixes = _SIDES[first]
    sides = (first, second)
    if first == "human_ref_a" and "labels" in fields:  # in SHP, 1 is for the first
        return Verdict(sides, as_number(fields["labels"], "labels") - 0.5, ["labels"])
    names: list[tuple[str, ...]] = [
        (suffix, side, f"model_{suffix}") for side, suffix in zip(sides, suffixes, strict=True)
    ]
    if winners := winner_columns(fields):
        winner = next((name for name in winners if names_a_winner(fields[name], names)), winners[0])
        wins = read_winner(fields, winner, names)
        remark = f"have a 'label' that is read as the suffix of the better of {first!r} and {second!r}"
        return Verdict(sides, wins[0] - wins[1], [winner], remark if winner == "label" else None)
    if first in _SIGNED_SIDES and (column := next(filter(fields.__contains__, _SIGNED), None)):
        remark = f"are ranked by {column!r} as in HelpSteer: below 0 for {first!r}, and above for {second!r}"
        return Verdict(sides, -as_number(fields[column], column), [column], remark)
    for stem in ("winner_model", "score", "rating"):
        if fields.keys() >= {*(columns := [f"{stem}_{suffix}" for suffix in suffixes])}:
            scores = [as_number(fields[column], column) for column in columns]
            return Verdict(sides, scores[0] - scores[1], columns)
    return None
