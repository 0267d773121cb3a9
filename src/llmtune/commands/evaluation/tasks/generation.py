"""Grades a model's completions by metrics and rewards."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from transformers import TrainerState

from llmtune.commands.evaluation.tasks.task import Task
from llmtune.commands.inference.completions import Completing
from llmtune.commands.inference.model import Model
from llmtune.core.config.command_options import Request
from llmtune.data.encoders.prompts import PromptWithReference, QuestionEncoder, Reference
from llmtune.errors import UsageError
from llmtune.generation.completion import Completion
from llmtune.rewards.items import Item
from llmtune.rewards.suite import Suite


class GenerationTask(Task):
    def __init__(self, request: Request, model: Model, first: "GenerationTask | None" = None) -> None:
        """A model that is compared gets the metrics and the classes of the `first` model's task."""
        model.require_language_model("--task generation")
        preprocessor, config, rewards = Completing.open_template(model), model.chat, model.rewards
        self._suite = suite = Suite(config, preprocessor.renderer)
        named = {metric.name for metric in suite.check.metrics}
        may_borrow = named == {"judge"} and bool(request.compare)
        by_reward_model = rewards.reward_model and "task" not in request.flags_set
        is_scored = config.metric or rewards.reward_function or by_reward_model
        is_optional = may_borrow or bool(is_scored and not named)
        encoder = functools.partial(
            QuestionEncoder,
            check=suite.check,
            is_optional=is_optional,
            asks_for_calls=not is_scored or "tool_call" in named,
        )
        self._work = Completing(
            request, model, preprocessor, None if request.task == ["preference"] else encoder, suite.functions
        )

        prompts = [
            prompt.wanted if isinstance(prompt, PromptWithReference) else None for prompt in self._work.inputs
        ]
        self.references: list[Reference] = first.references if first else list(filter(None, prompts))
        suite.fit(self.references)
        if first and str(suite) != first.graded_by:
            raise UsageError(
                f"--compare {model.name} cannot be graded by the same metric. Name one with --metric."
            )
        self.files, self.minor = self._work.inputs.files, suite.minor
        self.examples = self._work.inputs
        self.graded_by: str = str(suite)
        self.runs_baseline_first = may_borrow and None in prompts
        self.baseline: dict[int, str] = first.baseline if first else {}  # stands in for missing references
        if str(suite):
            model.summary["metric"] = str(suite)

    def run(self) -> Iterator[Item]:
        for batch in self._work.batches():
            yield from self._suite.grade(list(map(self._with_reference, batch)), TrainerState())

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        return self._suite.summarise(sums)

    def _with_reference(self, completion: Completion) -> Completion:
        prompt = completion.prompt
        if isinstance(prompt, PromptWithReference) or not self.runs_baseline_first:
            return completion
        reference = self.baseline.setdefault(prompt.index, completion.text)
        return replace(completion, prompt=PromptWithReference(**vars(prompt), reference=reference))
