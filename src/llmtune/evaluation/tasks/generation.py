"""Compares a model's completions with the data's own, or scores them with a reward model."""

import itertools
from collections.abc import Iterator, Mapping

from llmtune.config.command_options import Request
from llmtune.data.encoders.prompts import PromptEncoder, PromptWithReference, QuestionEncoder
from llmtune.evaluation import text_metrics
from llmtune.evaluation.items import Item
from llmtune.evaluation.tasks.task import Task
from llmtune.serving.completions import Completing
from llmtune.serving.model import Model


class GenerationTask(Task):
    def __init__(self, request: Request, model: Model, has_references: bool = True) -> None:
        model.require_language_model("--task generation")
        self._work = Completing(request, model, QuestionEncoder if has_references else PromptEncoder)
        self.files = self._work.inputs.files
        references = (example.reference for example in self._work.inputs)
        self._metrics = (
            text_metrics.CompletionMetrics(references, request.answer_pattern) if has_references else None
        )

    def run(self) -> Iterator[Item]:
        for completion, score in itertools.chain.from_iterable(self._work.batches()):
            sums: dict[str, float] = {"stop_rate": completion.stopped, "answer_length": len(completion.ids)}
            details = {"prediction": completion.text, "stopped": completion.stopped}
            if self._metrics and isinstance(completion.prompt, PromptWithReference):
                details["reference"] = reference = completion.prompt.reference
                sums |= self._metrics.sums(completion.text, reference)
                details["exact_match"] = sums["exact_match"]
            if score is not None:
                sums["reward"] = details["reward"] = score
            yield Item(f"row {completion.prompt.index}", sums, details)

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return text_metrics.summarise(sums)
