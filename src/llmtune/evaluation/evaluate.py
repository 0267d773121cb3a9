"""Runs `llmtune eval`, which evaluates one model, or two in turn, on a task."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from llmtune.config.command_options import Request
from llmtune.config.requests import CHOICE_TASKS
from llmtune.errors import UsageError
from llmtune.evaluation.items import CONFIDENCE, Item, intervals
from llmtune.evaluation.tasks.choice import ChoiceTask
from llmtune.evaluation.tasks.generation import GenerationTask
from llmtune.evaluation.tasks.harness import HarnessTask
from llmtune.evaluation.tasks.loss import LossTask
from llmtune.evaluation.tasks.preference import PreferenceTask
from llmtune.evaluation.tasks.task import Task
from llmtune.runs.output import Output
from llmtune.serving.model import Model
from llmtune.training import terminal

logger = logging.getLogger(__name__)


def results_table(results: Mapping[str, Any]) -> str:
    rows = [[f"{results['task']}, {results['count']:,} items", results["model"]]]
    rows += [[name, f"{value:.4f}"] for name, value in results["metrics"].items()]
    if compared := results.get("compared"):
        rows[0] += [compared["model"], "difference", f"{results['confidence']:.0%} interval"]
        for row in rows[1:]:
            if found := results["differences"].get(row[0]):
                interval = "{:+.4f} to {:+.4f}".format(*found["interval"]) if found["interval"] else "none"
                row += [f"{compared['metrics'][row[0]]:.4f}", f"{found['difference']:+.4f}", interval]
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows
    )


def run(request: Request) -> dict[str, Any]:
    """Prints the table, and returns the results without their items."""
    models = [Model.open(request)]
    if request.compare:
        models.append(models[0].other(request.compare))
    tasks = [_task(request, models[0])]
    for other in models[1:]:
        if isinstance(tasks[0], LossTask):
            _require_same_vocabulary(models[0], other)
        tasks.append(_task(request, other))
    output = request.output_file and Output(request.output_file, tasks[0].files)

    done = []
    for model, task in zip(models, tasks, strict=True):
        terminal.show_facts(model.facts)
        with model.running():
            done.append(list(task.run()))
        terminal.say("")
    done = _common(done)
    sides = [
        {"model": model.name, "count": len(items), "metrics": task.metrics(items)}
        for model, task, items in zip(models, tasks, done, strict=True)
    ]
    results: dict[str, Any] = {"task": ",".join(request.task), **sides[0]}
    if request.compare:
        results |= {"compared": sides[1], "confidence": CONFIDENCE}
        bounds, others = intervals(done[0], done[1], tasks[0].summarise), results["compared"]["metrics"]
        results["differences"] = {
            name: {"difference": value - others[name], "interval": bounds.get(name)}
            for name, value in results["metrics"].items()
            if name in others
        }
    terminal.say(results_table(results))
    if output:
        listed = [[{"item": item.key, **item.details} for item in items] for items in done]
        with output.writing() as file:
            whole = results | dict(zip(("items", "compared_items"), listed, strict=False))
            print(json.dumps(whole, indent=2, ensure_ascii=False), file=file)
    return results


def _task(request: Request, model: Model) -> Task:
    name = request.task[0]
    if name == "preference" and not model.source.gives_scores:
        if not model.rewards.reward_model:
            raise UsageError(
                f"{model.name} is no reward model. To have its completions scored, add --reward_model."
            )
        return GenerationTask(request, model, has_references=False)
    if name in CHOICE_TASKS:
        return ChoiceTask(request, model)
    own = {"loss": LossTask, "generation": GenerationTask, "preference": PreferenceTask}
    return own.get(name, HarnessTask)(request, model)


def _require_same_vocabulary(model: Model, other: Model) -> None:
    """Refuses models with different vocabularies, because a loss is a mean over tokens."""
    vocabulary, others = (each.source.tokenizer.get_vocab() for each in (model, other))
    if not (vocabulary.items() <= others.items() or others.items() <= vocabulary.items()):
        raise UsageError(
            f"--compare {other.name} has another vocabulary, so its loss for each token cannot be compared. "
            "Use another --task."
        )


def _common(done: Sequence[list[Item]]) -> list[list[Item]]:
    keys = set.intersection(*({item.key for item in items} for items in done))
    if not keys:
        raise UsageError("No item fits both models, so there is nothing to compare.")
    if lost := max(map(len, done)) - len(keys):
        logger.warning("%d items that only one of the models took are left out for both.", lost)
    return [[item for item in items if item.key in keys] for items in done]
