"""Finds all of a form's mistakes with a check that ends at the first."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from llmtune.apps.ui.messages import blame, flags_in
from llmtune.apps.ui.settings import Settings
from llmtune.errors import UsageError

_NEEDED = {"stage", "model_name_or_path", "dataset"}
# The ways in which a check says that a setting is for another stage, method, task or data set.
_FOR_ANOTHER = re.compile(
    r"(has no effect|cannot go) with --(stage|finetuning_type|task) |has no effect on records"
    r"|names no column|the data has no images|needs a weight for each --dataset"
)


@dataclass
class Peek:
    """The first records of a data set, with the name of their format and its kind, if those are known."""

    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    format: str = ""
    kind: str = ""


@dataclass
class Review:
    findings: Any = None  # what the check returned, if there are no errors
    errors: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the settings that do not apply


def review(
    settings: Settings,
    check: Callable[[Settings], Any],
    unreadable: Callable[[Settings], Iterable[tuple[str, str]]],
    deliberate: Collection[str] = (),
) -> Iterator[Review]:
    """Checks again without the settings that were refused, and yields the review whenever it has grown.

    A setting that does not apply is left out, unless it is `deliberate`, which makes it a mistake.
    `unreadable` tries the models and files one by one, since no check gets past a missing model.
    """
    result, wrong = Review(), set[str]()
    while True:
        omitted = {*result.left_out, *wrong} - _NEEDED
        remaining = {name: value for name, value in settings.items() if name not in omitted}
        try:
            findings = check(remaining)
        except UsageError as caught:
            error = str(caught)
        else:
            result.findings = None if result.errors else findings
            yield result
            return
        if idle := (_idle(error, result.left_out) & remaining.keys()) - {*deliberate, *_NEEDED}:
            result.left_out += sorted(idle)
            continue
        blamed = blame(error, remaining, remaining)
        if result.errors:  # and so an error may only miss what was omitted
            blamed = {
                name: text for name, text in blamed.items() if wrong.isdisjoint([name, *flags_in(text)])
            }
            result.errors += blamed.values()
        else:
            result.errors.append(error)
            yield result
            hidden = {name: text for name, text in unreadable(remaining) if name not in blamed}
            result.errors += (text for text in hidden.values() if text not in error)
            blamed |= hidden
        yield result
        wrong |= blamed.keys()
        if blamed.keys() <= _NEEDED:
            return


def _idle(error: str, left_out: Collection[str]) -> set[str]:
    """Lists the settings that are for something else, or that only serve one that is left out."""
    return {
        flags[0]
        for line in error.splitlines()
        if line.startswith("--") and (flags := flags_in(line))
        if _FOR_ANOTHER.search(line) or ("has no effect" in line and {*flags} & {*left_out})
    }
