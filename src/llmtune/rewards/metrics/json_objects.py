"""Grades a completion that is a JSON object or array."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llmtune.core import limits
from llmtune.data.encoders.prompts import Reference
from llmtune.generation.completion import Completion
from llmtune.rewards.metrics.answers import are_equal, without_reasoning
from llmtune.rewards.metrics.base import Grade, Metric
from llmtune.rewards.metrics.labels import OTHER

_FIELDS_REPORTED, _MOST_CLASSES, _LONGEST_VALUE = 50, 200, 80
_MOST_DISTINCT = 0.75  # of a field's values, if they are to count as classes
_ROOT = "(all)"  # the one field of an array, or of an empty object
_INVALID, _MISSING = object(), object()


class Json(Metric):
    """The fields are the reference's, such as `customer.name`. The reward is the three results' mean."""

    name, keys, needs = "json", ("json_exact", "json_valid", "field_accuracy"), "a JSON object or array"
    _reported: Sequence[str] = ()
    _classes: Mapping[str, set[str]] = {}  # the values of each field that has only a few

    def suits(self, reference: Reference) -> bool:
        return not reference.calls and isinstance(_parse(reference.text), dict | list)

    def fit(self, references: Sequence[Reference]) -> None:
        values = defaultdict(list)
        for reference in filter(self.suits, references):
            for name, value in _fields(_parse(reference.text)):
                values[name].append(_as_class(value))
        commonest = sorted(values.keys() - {_ROOT}, key=lambda name: (-len(values[name]), name))
        self._reported = commonest[:_FIELDS_REPORTED]
        self._classes = {
            name: classes
            for name in self._reported
            if 1 < len(classes := set(values[name])) <= min(len(values[name]) * _MOST_DISTINCT, _MOST_CLASSES)
        }

    def grade_one(self, completion: Completion, reference: Reference) -> Grade:
        answer, target = _parse(completion.text), _parse(reference.text)
        answer_fields, fields = dict(_fields(answer)), dict(_fields(target))
        right = {name: are_equal(answer_fields.get(name, _MISSING), value) for name, value in fields.items()}
        results = (are_equal(answer, target), answer is not _INVALID, statistics.fmean(right.values()))
        sums = dict(zip(self.keys, map(float, results), strict=True))
        for name in right.keys() & self._reported:
            sums |= {f"right/{name}": right[name], f"total/{name}": 1}
        classes = {}
        for name in (name for name in self._classes if name in fields):
            expected, predicted = _as_class(fields[name]), _as_class(answer_fields.get(name, _MISSING))
            # The text "1" and the number 1 look alike.
            is_class = predicted in self._classes[name] and (predicted == expected) == right[name]
            classes[name] = expected, predicted if is_class else OTHER
        if answer is _INVALID:
            failure: str | None = "It is not valid JSON."
        elif wrong := [name for name in right if not right[name]]:
            failure = f"It differs in {', '.join(wrong)}."
        else:
            failure = None if sums["json_exact"] else "It has fields that the reference lacks."
        return Grade(sums, statistics.fmean(results), failure, classes)

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return super().summarise(sums) | {
            f"field_accuracy/{name}": sums[f"right/{name}"] / total
            for name in self._reported
            if (total := sums.get(f"total/{name}"))
        }


def _parse(text: str) -> Any:
    """Reads the whole text strictly, as the program that uses the model will."""

    def refuse(constant: str) -> None:
        raise ValueError(f"JSON has no {constant}.")

    try:
        value = json.loads(without_reasoning(text), parse_constant=refuse)
    except (ValueError, RecursionError):
        return _INVALID
    return _INVALID if limits.excess(value) else value


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}" if path else key)
    else:
        yield path or _ROOT, value


def _as_class(value: Any) -> str:
    if value is _MISSING:
        return OTHER
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]
