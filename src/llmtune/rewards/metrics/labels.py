"""Grades a completion that names a class."""

import statistics
from collections.abc import Mapping, Sequence

from llmtune.data.encoders.prompts import Reference
from llmtune.generation.completion import Completion
from llmtune.rewards.metrics.answers import final_answer, plain
from llmtune.rewards.metrics.base import Grade, Metric

OTHER = "(other)"  # stands for whatever is none of the references' classes


class Label(Metric):
    """Macro F1 is the mean of 2 hits / (references + completions) over the references' classes."""

    name, keys, needs = "label", ("accuracy", "macro_f1"), "a label"
    _classes: Mapping[str, str] = {}  # each as the references first spell it

    def suits(self, reference: Reference) -> bool:
        return not reference.calls

    def fit(self, references: Sequence[Reference]) -> None:
        labels = [self._label(reference.text) for reference in reversed(references) if self.suits(reference)]
        self._classes = {plain(label): label for label in labels}

    def grade_one(self, completion: Completion, reference: Reference) -> Grade:
        answer, target = plain(self._label(completion.text)), plain(self._label(reference.text))
        is_right = answer == target
        predicted = self._classes.get(answer, OTHER)
        expected = self._classes.get(target, OTHER)
        sums = {
            "accuracy": float(is_right),
            f"hits/{expected}": is_right,
            f"expected/{expected}": 1,
            f"predicted/{predicted}": 1,
        }
        failure = "The label is wrong." if answer in self._classes else "It is none of the labels."
        return Grade(sums, float(is_right), None if is_right else failure, {"label": (expected, predicted)})

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        f1 = [
            2 * sums[f"hits/{label}"] / (expected + sums.get(f"predicted/{label}", 0))
            for label in self._classes.values()
            if (expected := sums.get(f"expected/{label}"))
        ]
        return {"accuracy": sums["accuracy"] / sums["count"], "macro_f1": statistics.fmean(f1)}

    def _label(self, text: str) -> str:
        return final_answer(text, self.options.answer_pattern)
