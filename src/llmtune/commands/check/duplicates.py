"""Names the duplicates in the training data, and the evaluation records that leak into it."""

from collections import Counter
from typing import Any

from llmtune.core.text import counted
from llmtune.data.duplicates.matches import match
from llmtune.data.splits import Splits

_NAMED = 10
_VERBS = {"same": "is the same as", "near": "is nearly the same as", "prompt": "has the prompt of"}


def duplicate_findings(data: Splits, deduplicates: bool) -> dict[str, Any]:
    """The lists also have what `--deduplicate` has dropped. The counts are of what is left."""
    matches = data.matches()
    duplicates = [found for found in match(matches.training, matches.training) if found.kind != "prompt"]
    held_out = {(source, index) for source, part in enumerate(data.held_out) for index in part["index"][:]}
    members = matches.remaining() if deduplicates else matches.training
    trained = [member for member in members if (member.source, member.record) not in held_out]

    sets = []  # the number of each evaluation set's records, and its leaks
    if held_out:
        evaluated = (member for member in members if (member.source, member.record) in held_out)
        sets.append((len(held_out), match(evaluated, trained)))
    for source, report in enumerate(data.eval_reports, matches.training_sources):
        evaluated = (member for member in matches.members if member.source == source)
        sets.append((report.records, match(evaluated, matches.training if deduplicates else trained)))
    overlap = {
        name or "evaluation": {
            "examples": records,
            "in_training": 0 if deduplicates else sum(leak.kind != "prompt" for leak in leaks),
            "prompt_in_training": 0 if deduplicates else len(leaks),
        }
        for name, (records, leaks) in zip(data.evaluation, sets, strict=True)
    }
    return {
        "deduplicate": deduplicates,
        "duplicates": 0 if deduplicates else len(duplicates),
        "duplicate_records": [duplicate._asdict() for duplicate in duplicates],
        "overlap": overlap,
        "leaks": [leak._asdict() for _, leaks in sets for leak in leaks],
    }


def duplicates_in_words(findings: dict[str, Any]) -> dict[str, str]:
    duplicates, leaks, is_dropped = findings["duplicate_records"], findings["leaks"], findings["deduplicate"]
    remedy = f"--deduplicate {'has dropped' if is_dropped else 'would drop'}"
    kinds = Counter(duplicate["kind"] for duplicate in duplicates)
    counts = f"{counted(kinds['same'], 'exact duplicate')} and {counted(kinds['near'], 'near duplicate')}"
    lines = {"duplicates": _listing(f"{counts}, which {remedy}", duplicates) if duplicates else "none"}
    if leaks and is_dropped:
        heading = f"{remedy} the training records that match {counted(len(leaks), 'evaluation record')}"
        lines["overlap"] = _listing(heading, leaks)
    elif findings["overlap"]:
        heading = "\n".join(
            f"{name}: {overlap['in_training']:,} of {overlap['examples']:,} records are also trained on, and "
            f"{overlap['prompt_in_training'] - overlap['in_training']:,} more have a trained record's prompt"
            for name, overlap in findings["overlap"].items()
        )
        lines["overlap"] = _listing(heading, leaks)
    return lines


def _listing(heading: str, matches: list[dict[str, str]]) -> str:
    """Names some of each kind, so that many of one kind do not hide another."""
    by_kind = [[found for found in matches if found["kind"] == kind] for kind in _VERBS]
    lines = [
        f"{found['record']} {_VERBS[found['kind']]} {found['other']}"
        for alike in by_kind
        for found in alike[:_NAMED]
    ]
    more = (
        [f"and {len(matches) - len(lines):,} more, which --json lists"] if len(matches) > len(lines) else []
    )
    return "\n  ".join([heading, *lines, *more])
