"""Runs `llmtune eval`, which evaluates one model, or several in turn, on a task."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from llmtune.commands.evaluation import tables
from llmtune.commands.evaluation.leaks import overlap_with
from llmtune.commands.evaluation.report import EvalReport
from llmtune.commands.evaluation.tasks.choice import ChoiceTask
from llmtune.commands.evaluation.tasks.generation import GenerationTask
from llmtune.commands.evaluation.tasks.harness import HarnessTask
from llmtune.commands.evaluation.tasks.loss import LossTask
from llmtune.commands.evaluation.tasks.preference import PreferenceTask
from llmtune.commands.evaluation.tasks.task import Task
from llmtune.commands.inference.model import Model
from llmtune.commands.output_file import OutputFile
from llmtune.core import console
from llmtune.core.config.command_options import Request
from llmtune.core.config.requests import CHOICE_TASKS
from llmtune.core.config.stage_options import PairOptions
from llmtune.errors import UsageError
from llmtune.result import Difference, EvalResult, Overlap
from llmtune.rewards.items import Item, confusion, intervals

logger = logging.getLogger(__name__)


def run(request: Request) -> EvalResult:
    first = Model.open(request)
    if not request.task:
        if not first.source.gives_scores:
            request.refuse(PairOptions.model_fields, "with --task generation")
        request = request.replace(task=["preference" if first.source.gives_scores else "generation"])
    if len(set(request.compare)) < len(request.compare):
        raise UsageError("--compare names a model twice.")
    models = [first, *map(first.other, request.compare)]
    for other in models[1:] if request.task == ["loss"] else ():
        _require_same_vocabulary(first, other)
    tasks = [_task(request, first)]
    tasks += [_task(request, other, tasks[0]) for other in models[1:]]
    output = request.output_file and OutputFile(request.output_file, tasks[0].files)
    report = EvalReport(request, first, tasks[0].files)
    overlaps = [overlap_with(model.source, task.examples) for model, task in zip(models, tasks, strict=True)]

    done: list[list[Item]] = [[] for _ in models]
    order = list(range(len(models)))
    if tasks[0].runs_baseline_first:
        order[:2] = 1, 0
    for index in order:
        console.show_summary(models[index].summary)
        with models[index].running():
            done[index] = list(tasks[index].run())
        console.say("")
    done = _common(done)
    result, *others = (_measure(request, *args) for args in zip(models, tasks, done, overlaps, strict=True))
    compared = [
        replace(other, differences=_differences(result, other, intervals(done[0], items, tasks[0].summarise)))
        for other, items in zip(others, done[1:], strict=True)
    ]
    result = replace(result, compared=compared)

    names = [name for name in result.metrics if name not in tasks[0].minor]
    console.say(tables.describe(result, names))
    if output:
        with output.writing() as file:
            json.dump(result.as_json(with_items=True), file, indent=2, ensure_ascii=False, default=str)
            file.write("\n")
    if page := report.write(result, names, done, [model.summary for model in models]):
        console.say(f"\nThe report is {page}")
    return replace(result, report=page)


def _task(request: Request, model: Model, first: Task | None = None) -> Task:
    name = request.task[0]
    if name == "preference" and not model.source.gives_scores:
        if not (model.rewards.reward_model or model.rewards.reward_function):
            raise UsageError(
                f"{model.name} is no reward model. To have its completions scored, add --reward_model or "
                "--reward_function."
            )
        name = "generation"
    if name == "generation":
        return GenerationTask(request, model, first if isinstance(first, GenerationTask) else None)
    if name in CHOICE_TASKS:
        return ChoiceTask(request, model)
    tasks = {"loss": LossTask, "preference": PreferenceTask}
    return tasks.get(name, HarnessTask)(request, model)


def _measure(
    request: Request, model: Model, task: Task, items: Sequence[Item], overlap: Overlap | None
) -> EvalResult:
    return EvalResult(
        task=",".join(request.task),
        model=model.name,
        count=len(items),
        metrics=task.metrics(items),
        intervals=intervals(items, None, task.summarise),
        confusion=confusion(items),
        items=[item.as_json() for item in items],
        overlap=overlap,
    )


def _differences(
    result: EvalResult, other: EvalResult, bounds: dict[str, tuple[float, float]]
) -> dict[str, Difference]:
    return {
        name: Difference(value - other.metrics[name], bounds.get(name))
        for name, value in result.metrics.items()
        if name in other.metrics
    }


def _require_same_vocabulary(model: Model, other: Model) -> None:
    """Refuses models with different vocabularies, because a loss is a mean over tokens."""
    vocabulary, others = (candidate.source.tokenizer.get_vocab() for candidate in (model, other))
    if not (vocabulary.items() <= others.items() or others.items() <= vocabulary.items()):
        raise UsageError(
            f"--compare {other.name} has another vocabulary, so its loss for each token cannot be compared. "
            "Use another --task."
        )


def _common(done: Sequence[list[Item]]) -> list[list[Item]]:
    keys = set.intersection(*({item.key for item in items} for items in done))
    if not keys:
        raise UsageError("No item fits all the models, so there is nothing to compare.")
    if lost := max(map(len, done)) - len(keys):
        logger.warning("%d items that only some of the models took are left out for all.", lost)
    return [[item for item in items if item.key in keys] for items in done]
