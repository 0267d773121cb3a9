"""Reads the marks with which other tools exclude a message, or a part of one, from the loss."""

from collections.abc import Sequence
from typing import Any

from llmtune.errors import UsageError

# Each key, with the value that means "train on it". docs/data.md says which tools write them.
MARKS = {
    **dict.fromkeys(
        ("weight", "loss", "loss_scale", "train", "training", "loss_weight", "step_loss_mask"), 1
    ),
    "masked": 0,
}
DETAILS = ("train_detail", "training_detail")
_WORDS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}

Span = tuple[int, int]  # of characters


def take_mark(item: dict[str, Any], field: str) -> bool | None:
    """Removes the marks of a message or a part, and returns whether it is trained, or None if it has none."""
    verdicts = []
    for key in (key for key in MARKS if key in item):
        value = item.pop(key)
        if (number := _WORDS.get(str(value).lower())) is None:
            raise UsageError(
                f"{field} has the {key} {value!r}; only 0 and 1, or false and true, are supported."
            )
        verdicts.append(number == MARKS[key])
    return all(verdicts) if verdicts else None


def untrained_spans(details: Any, length: int, field: str) -> list[Span]:
    """Reads axolotl's ranges. Their ends are inclusive, and only what one of them marks is trained."""
    try:
        marked = (detail for detail in details if take_mark(dict(detail), field))
        trained = sorted((int(detail["begin_offset"]), int(detail["end_offset"]) + 1) for detail in marked)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{field} needs begin_offset, end_offset and train in each of its ranges.") from None
    return _gaps(trained, length)


def _gaps(spans: Sequence[Span], length: int) -> list[Span]:
    gaps, reached = [], 0
    for start, end in (*spans, (length, length)):
        if reached < min(start, length):
            gaps.append((reached, min(start, length)))
        reached = max(reached, end)
    return gaps
