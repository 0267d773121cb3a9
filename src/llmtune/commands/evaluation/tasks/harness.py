"""Runs any task of lm-evaluation-harness on the model as llmtune loads it."""

import importlib.util
import math
import numbers
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from llmtune.commands.evaluation.tasks.task import Task
from llmtune.commands.inference.model import Model
from llmtune.core.config.command_options import Request
from llmtune.core.config.requests import BUILT_IN_TASKS
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.rewards.items import Item

_BATCH_SIZE = 8  # the harness pads, and keeps all the logits


class HarnessTask(Task):
    """The metrics are the harness's own. Those that are means over the items also get intervals."""

    def __init__(self, request: Request, model: Model) -> None:
        self._request, self._model, self._manager = request, model, _find_tasks(request)
        model.require_language_model(f"--task {request.task[0]}")
        if request.apply_chat_template:
            model.use_template()
        model.summary["data"] = f"{', '.join(request.task)}, by lm-evaluation-harness"
        self._metrics: dict[str, float] = {}

    def run(self) -> Iterator[Item]:
        results = self._evaluate()
        for task, reported in results["results"].items():
            metrics = {
                _name(*key.split(",", 1)): value
                for key, value in reported.items()
                if "," in key and "_stderr," not in key and _is_number(value)
            }
            self._metrics |= {f"{task}/{name}": float(value) for name, value in metrics.items()}
            by_document: dict[int, dict[str, float]] = {}
            for sample in results["samples"].get(task, ()):
                values = {_name(name, sample["filter"]): sample[name] for name in sample["metrics"]}
                by_document.setdefault(sample["doc_id"], {}).update(values)
            documents = by_document.values()
            means = [
                name for name in metrics if _is_mean(metrics[name], [row.get(name) for row in documents])
            ]
            for number, values in by_document.items():
                sums = {name: float(values[name]) for name in means}
                yield Item(f"{task} {number}", sums, sums, (task,))

    def metrics(self, done: Sequence[Item]) -> dict[str, float]:
        return self._metrics

    def _evaluate(self) -> Any:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        request, model = self._request, self._model
        dtype = model.placement.precision.compute
        wrapped = HFLM(
            model.load().model.lm,
            tokenizer=model.source.tokenizer,
            backend="causal",
            batch_size=request.generation_batch_size or _BATCH_SIZE,
            max_length=model.cutoff_len or model.source.text_positions,
            softmax_dtype=torch.float32,
            mixed_precision_dtype=None if dtype == torch.float32 else dtype,
        )
        try:
            return simple_evaluate(
                wrapped,
                tasks=list(request.task),
                num_fewshot=request.n_shot,
                limit=model.data.max_samples,
                apply_chat_template=request.apply_chat_template,
                task_manager=self._manager,
                bootstrap_iters=0,
            )
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a task is a program, which also downloads its data
            raise UsageError(
                f"lm-evaluation-harness failed: {type(error).__name__}: {first_line(error)}"
            ) from error


def _find_tasks(request: Request) -> Any:
    names, folder = request.task, request.include_path
    if importlib.util.find_spec("lm_eval") is None:
        hint = did_you_mean(names[0], BUILT_IN_TASKS)
        raise UsageError(
            f"--task {names[0]} is none of {', '.join(BUILT_IN_TASKS)}.{hint}\n"
            "Other tasks need lm-evaluation-harness: pip install lm-eval"
        )
    if folder and not Path(folder).is_dir():
        raise UsageError(f"--include_path {folder} is not a folder.")
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):  # reading the thousands that it comes with takes a while
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            hint = did_you_mean(name, BUILT_IN_TASKS) or did_you_mean(name, manager.all_tasks)
            raise UsageError(f"--task {name} is not ours, nor lm-evaluation-harness's.{hint}")
    return manager


def _name(metric: str, answer_filter: str) -> str:
    return metric if answer_filter == "none" else f"{metric},{answer_filter}"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _is_mean(metric: float, values: list[Any]) -> bool:
    return bool(values) and all(map(_is_number, values)) and math.isclose(statistics.fmean(values), metric)
