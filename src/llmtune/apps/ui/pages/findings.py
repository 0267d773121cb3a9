"""Shows what `llmtune.check` has found."""

from typing import Any

from llmtune.apps.ui.widgets import box, card, gigabytes, meter, notice, pictures, table, text
from llmtune.core.text import counted
from llmtune.result import Match, Sample

Findings = dict[str, Any]
_LIKENESS = {"same": "the same", "near": "nearly the same", "prompt": "the same prompt"}


def memory(found: Findings) -> None:
    needed, available = found["memory"]["estimate_bytes"], found["memory"]["available_bytes"]
    where = f"on each GPU of {found['gpus']}" if found["gpus"] else "here"
    with box("stack tight"):
        with box("spread"):
            text("Memory", tag="h3")
            text(f"about {gigabytes(needed)} of the {gigabytes(available)} {where}", "figure")
        meter(needed / available, "Estimated memory", is_over=needed > available)
        text(
            ", ".join(f"{name} {size / 1e9:.1f}" for name, size in found["memory"]["parts"].items()),
            "faint small",
        )
        table([], found["costs"].items(), "flags")
    if advice := found.get("advice"):
        notice("warning", advice["text"], "It does not fit")


def matches(noun: str, consequence: str, count: int, first: list[Match]) -> None:
    """Lists records that are like a training record."""
    if count:
        listed = f" These are the first {len(first):,}." if len(first) < count else ""
        with card(counted(count, noun), consequence + listed, "matches"):
            rows = ([match.record, _LIKENESS[match.kind], match.other, match.text] for match in first)
            table(["Record", "Likeness", "Training record", "Its start"], rows, "records")


def sample(sequence: Sample, label: str = "") -> None:
    trained = f", {sequence.trained_tokens:,} trained" if sequence.trained_tokens else ""
    with box("stack tight"):
        text(f"{label}{sequence.tokens:,} tokens{trained}", "faint small")
        pictures(sequence.images)
        with box("sample"):
            for piece, has_loss in sequence.spans:
                text(piece, tag="mark" if has_loss else "span")
