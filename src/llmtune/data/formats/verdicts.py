"""Reads two completions side by side, with a column that tells which of them is better."""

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
    for joint in ("_", "", " ")
}
_NAMING = ("better_response_id", "safer_response_id", "winner", "preference", "preferred", "choice", "chosen")
_SIGNED = ("overall_preference", "preference_strength")  # in HelpSteer, below 0 for the first
_ONE_HOT = ("winner_model_a", "winner_model_b")
_TIES = ("tie", "tie (bothbad)", "both_bad", "equal", "draw")


class Verdict(NamedTuple):
    sides: tuple[str, str]  # the completions' columns
    lead: float  # of the first over the second
    columns: list[str]  # that hold the verdict


def read_verdict(fields: Mapping[str, Any]) -> Verdict | None:
    first = next((name for name in fields if name in _SIDES and _SIDES[name][0] in fields), None)
    if not first or not fields.keys().isdisjoint(("rejected", *COMPLETION_COLUMNS)):
        return None
    second, *suffixes = _SIDES[first]
    sides = (first, second)
    if column := next(filter(fields.__contains__, _SIGNED), None):
        return Verdict(sides, -as_number(fields[column], column), [column])
    if all(name in fields for name in _ONE_HOT):
        wins = [as_number(fields[name], name) for name in _ONE_HOT]
        return Verdict(sides, wins[0] - wins[1], [*_ONE_HOT])
    if first == "human_ref_a" and "labels" in fields:  # in SHP, 1 is for the first
        return Verdict(sides, as_number(fields["labels"], "labels") - 0.5, ["labels"])
    if not (column := next(filter(fields.__contains__, (*_NAMING, "label")), None)):
        return None
    winner = plain_name(fields[column]).removesuffix(".0")
    for side, suffix, lead in zip(sides, suffixes, (1, -1), strict=True):
        if winner in (side, suffix, f"model_{suffix}"):
            return Verdict(sides, lead, [column])
    if winner in _TIES:
        return Verdict(sides, 0, [column])
    raise UsageError(
        f"the field {column!r} must name {first!r} or {second!r}, as {' or '.join(suffixes)}, or say 'tie'. "
        f"It is {fields[column]!r:.60}."
    )
