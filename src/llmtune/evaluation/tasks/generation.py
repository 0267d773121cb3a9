"""A model's answers, held against the data's own or scored by a reward model."""

import itertools
from collections.abc import Iterator, Mapping

from llmtune.config.command_options import Request
from llmtune.data.encoders.prompts import PromptEncoder, PromptWithReference, QuestionEncoder
from llmtune.evaluation import text_metrics
from llmtune.evaluation.items import Item
from llmtune.evaluation.tasks.task import Task
from llmtune.serving.completions import Answering
from llmtune.serving.model import Model


class GenerationTask(Task):
    def __init__(self, request: Request, model: Model, has_references: bool = True) -> None:
        model.require_language_model("--task generation")
        self._work = Answering(request, model, QuestionEncoder if has_references else PromptEncoder)
        self.files = self._work.rows.files
        references = (example.reference for example in self._work.rows)
        self._metrics = (
            text_metrics.AnswerMetrics(references, request.answer_pattern) if has_references else None
        )

    def run(self) -> Iterator[Item]:
        for answer, score in itertools.chain.from_iterable(self._work.batches()):
            tallies: dict[str, float] = {"stop_rate": answer.stopped, "answer_length": len(answer.ids)}
            details = {"prediction": answer.text, "stopped": answer.stopped}
            if self._metrics and isinstance(answer.prompt, PromptWithReference):
                details["reference"] = reference = answer.prompt.reference
                tallies |= self._metrics.tally(answer.text, reference)
                details["exact_match"] = tallies["exact_match"]
            if score is not None:
                tallies["reward"] = details["reward"] = score
            yield Item(f"row {answer.prompt.index}", tallies, details)

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return text_metrics.summarise(sums)
