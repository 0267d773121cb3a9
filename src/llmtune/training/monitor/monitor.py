"""Tells callbacks and trackers what the trainer does, and keeps its logs and its report."""

import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from torch.utils.data import DataLoader
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, ExportableState
from transformers.trainer_utils import TrainerMemoryTracker, speed_metrics

from llmtune.core.file_names import JACKKNIFE, TRAINER_STATE
from llmtune.core.text import counted
from llmtune.data.examples import Example
from llmtune.distributed.engine import Engine
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.report.html_report import PairScores, RunReport
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.runs.store.directory import RunDirectory
from llmtune.runs.store.logs import MetricsLog, read_state
from llmtune.training.arguments import metric_prefix
from llmtune.training.loss import Evaluation, LossSums, Metrics, means_of
from llmtune.training.monitor.alerts import Alerts
from llmtune.training.plan import Plan


@dataclass
class _Interval:
    """Sums up the steps since the last log."""

    losses: list[float] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)
    further: dict[str, list[float]] = field(default_factory=dict)
    last: Metrics = field(default_factory=dict)  # what is logged as the last step had it
    tokens: int = 0
    seconds: float = 0.0


class Monitor:
    """Callbacks steer the trainer through `control`, as they do transformers' own.

    `DefaultFlowCallback` sets it by the flags, such as `--eval_steps`.
    """

    def __init__(
        self, plan: Plan, directory: RunDirectory, summary: dict[str, str], start: Checkpoint | None
    ) -> None:
        self._plan, self._args, self._stage = plan, plan.args, plan.stage
        self._memory = TrainerMemoryTracker(plan.args.skip_memory_metrics)
        # It tells a run's stages apart by the name of the function that calls it.
        self._memory.stages = {"__init__": "init", "attach": "init", "begin": "train", "log_summary": "train"}
        self._memory.start()
        self.state, self.control = _starting_state(plan, start), TrainerControl()
        self.callbacks: list[TrainerCallback] = []
        self.log_file = MetricsLog(directory.path, self.state, directory.writes)

        state, saved = self.state, start.progress if start else {}
        self._loss_total, self._interval = saved.get("loss", 0.0), _Interval(**saved.get("interval", {}))
        self._first_step, self._first_tokens = state.global_step, state.num_input_tokens_seen
        # A checkpoint may come before an evaluation that its step asked for, or before the epoch's end.
        self._owed = saved.get("owed", {})
        self._ended_epoch_at = saved.get("ended_epoch_at", state.global_step)
        self._evaluations_since_best = saved.get("evaluations_since_best", 0)
        self._jackknives = saved.get("jackknives", {})  # of the best step and the latest, as JSON's keys
        self.final_step: int | None = None  # whose weights the run ends on
        updates = plan.stage.schedule.updates_per_rollout
        self.alerts = Alerts(plan.stage.alert_rules, state.max_steps, updates, saved.get("alerts", {}))
        data_reports = plan.data.train_reports + plan.data.eval_reports
        self.report = RunReport(
            directory=directory,
            state=state,
            summary=summary,
            warnings=[warning for report in data_reports for warning in report.warnings()],
            alerts=self.alerts.warnings.values(),
            progress_metrics=plan.stage.progress_metrics,
            pair_scores=PairScores(**saved.get("pair_scores", {})),
        )

    @property
    def is_over(self) -> bool:
        return self._is_complete or self.control.should_training_stop

    @property
    def owes_end_of_epoch(self) -> bool:
        """Tells whether a resumed checkpoint was saved between an epoch's last step and its end."""
        step = self.state.global_step
        return self._ended_epoch_at != step and (self._is_complete or step % self._plan.steps.per_epoch == 0)

    @property
    def _is_complete(self) -> bool:
        return self.state.global_step >= self.state.max_steps or bool(self.stop_reason)

    @property
    def stop_reason(self) -> str | None:
        """Says why the run is finished before its last step, if it is."""
        state, patience = self.state, self._plan.config.early_stopping_steps
        if patience and self._evaluations_since_best >= patience and state.global_step < state.max_steps:
            metric, evaluations = self._args.metric_for_best_model, self._evaluations_since_best
            return f"{metric} has not improved in {counted(evaluations, 'evaluation')}"
        return self._stage.stop_reason

    def attach(self, engine: Engine[ModelWrapper]) -> None:
        """Callbacks get the language model itself, as they would from transformers."""
        self._engine, self._weights = engine, engine.model.lm.num_parameters(exclude_embeddings=True)
        callbacks = self.callbacks
        if self._args.restore_callback_states_from_checkpoint:
            callbacks = _restored(callbacks, self.state.stateful_callbacks)
        parts = engine.model.lm, self._plan.source.tokenizer, engine.optimizer, engine.scheduler
        self._handler = CallbackHandler([DefaultFlowCallback, *callbacks], *parts)
        self._handler.train_dataloader = self._plan.steps.loader
        self.fire("on_init_end")
        self._memory.stop_and_update_metrics()

    def fire(self, event: str, *details: Any) -> None:
        self.control = getattr(self._handler, event)(self._args, self.state, self.control, *details)

    def begin(self) -> None:
        self._began = time.time()
        self._memory.start()
        self.fire("on_train_begin")
        for name, is_owed in self._owed.items():
            setattr(self.control, name, is_owed)

    def begin_step(self) -> None:
        self.fire("on_step_begin")
        self._step_began, self._rate = time.perf_counter(), self._engine.learning_rate

    def end_step(
        self, batch: Sequence[Example], sums: LossSums, grad_norm: float | None, further: Metrics
    ) -> None:
        args, state, interval = self._args, self.state, self._interval
        loss, totals, tokens = sums.objective.item(), sums.totals(), sum(example.tokens for example in batch)
        state.total_flos += 6.0 * tokens * self._weights
        if args.include_num_input_tokens_seen != "no":
            state.num_input_tokens_seen += tokens
        further = {**(self._stage.buffer.metrics if self._stage.buffer else {}), **(further or {})}

        self._loss_total += loss
        interval.losses.append(loss)
        for name, total in totals.items():
            interval.sums[name] = interval.sums.get(name, 0.0) + total
        for name, value in further.items():
            interval.further.setdefault(name, []).append(value)
        interval.last = ({} if grad_norm is None else {"grad_norm": grad_norm}) | {
            "learning_rate": self._rate
        }
        interval.tokens += tokens
        interval.seconds += time.perf_counter() - self._step_began
        self.report.pair_scores.add_trained(sums.pair_scores())
        self.alerts.see(state.global_step, self._stage.metrics(means_of(totals) | further))

        if self._stage.stop_reason:
            self.control.should_training_stop = self.control.should_log = True
        self.fire("on_step_end")
        if args.torch_empty_cache_steps and state.global_step % args.torch_empty_cache_steps == 0:
            clear_device_cache()

    def end_epoch(self) -> None:
        self._ended_epoch_at = self.state.global_step
        self.fire("on_epoch_end")

    def mark(self) -> Callable[[], None]:
        """Returns a function that forgets what is logged from here on, for work that will be done again."""
        history, control = self.state.log_history, self.control
        length, should_evaluate = len(history), control.should_evaluate

        def rewind() -> None:
            del history[length:]
            control.should_evaluate = should_evaluate

        return rewind

    def log_steps(self) -> None:
        """Logs the steps since the last log. `loss` is their mean, with any router loss."""
        interval, self._interval = self._interval, _Interval()
        if not interval.losses:
            return
        further = {name: statistics.fmean(values) for name, values in interval.further.items()}
        logs = self._stage.metrics(means_of(interval.sums) | further)
        logs |= {"loss": statistics.fmean(interval.losses), **interval.last}
        logs["tokens_per_second"] = interval.tokens / interval.seconds
        if self._args.include_num_input_tokens_seen != "no":
            tokens = self.state.num_input_tokens_seen - self._first_tokens
            logs |= speed_metrics("train", self._began, num_tokens=tokens)
        self._log(logs)

    def log_summary(self) -> Metrics:
        """Sums up the run. The speeds are of this process's steps, and the loss is of all."""
        state, steps = self.state, self.state.global_step - self._first_step
        metrics = speed_metrics(
            "train", self._began, num_samples=steps * self._plan.steps.size, num_steps=steps
        )
        metrics |= {
            "total_flos": state.total_flos,
            "train_loss": self._loss_total / max(state.global_step, 1),
        }
        self._memory.stop_and_update_metrics(metrics)
        self._log(metrics)
        return metrics

    def begin_evaluation(self, batches: DataLoader) -> Iterator[list[Example]]:
        self._handler.eval_dataloader, self._evaluation_began = batches, time.time()
        for batch in batches:
            yield batch
            self.fire("on_prediction_step")

    def end_evaluation(self, set_name: str, evaluation: Evaluation, examples: int) -> Metrics:
        prefix, steps = metric_prefix(set_name), len(self._handler.eval_dataloader)
        metrics = _prefixed(prefix, evaluation.metrics)
        metrics |= speed_metrics(prefix, self._evaluation_began, num_samples=examples, num_steps=steps)
        self.report.pair_scores.add_held_out(list(evaluation.pair_scores), self.state.global_step)
        best, latest = str(self.state.best_global_step), str(self.state.global_step)
        self._jackknives = {step: self._jackknives.get(step, {}) for step in (best, latest)}
        self._jackknives[latest] |= _prefixed(prefix, evaluation.jackknife)
        self._log(logs := dict(metrics))
        self.fire("on_evaluate", logs)
        return metrics

    def evaluation_at(self, step: int) -> Metrics:
        logs = (entry for entry in self.state.log_history if entry["step"] == step)
        return {name: value for entry in logs for name, value in entry.items() if name.startswith("eval_")}

    def note_best(self, metric: float) -> None:
        """Keeps track of the step at which `--metric_for_best_model` was best."""
        args, state, sign = self._args, self.state, 1 if self._args.greater_is_better else -1
        is_best = sign * metric > (-math.inf if state.best_metric is None else sign * state.best_metric)
        self._evaluations_since_best = 0 if is_best else self._evaluations_since_best + 1
        if is_best:
            state.best_metric = metric
            state.best_global_step = None if args.save_strategy == "no" else state.global_step
        if args.save_strategy == "best":
            self.control.should_save = is_best
        elif is_best and args.load_best_model_at_end:
            self.control.should_save = True

    def state_dict(self) -> dict[str, Any]:
        evaluates = self.control.should_evaluate
        return {
            "loss": self._loss_total,
            "pair_scores": vars(self.report.pair_scores),
            "interval": vars(self._interval),
            "owed": {"should_evaluate": evaluates, "should_save": evaluates and self.control.should_save},
            "ended_epoch_at": self._ended_epoch_at,
            "evaluations_since_best": self._evaluations_since_best,
            "jackknives": self._jackknives,
            "alerts": self.alerts.state_dict(),
        }

    def save_state(self, folder: Path) -> None:
        """Writes trainer_state.json, with the state of the callbacks that have any."""
        stateful = [
            part for part in (*self._handler.callbacks, self.control) if isinstance(part, ExportableState)
        ]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        self.state.save_to_json(folder / TRAINER_STATE)

    def save_jackknife(self, folder: Path) -> None:
        if jackknife := self._jackknives.get(str(self.final_step)):
            (folder / JACKKNIFE).write_text(json.dumps(jackknife))

    def _log(self, logs: Metrics) -> None:
        logs["epoch"] = self.state.epoch
        if self._args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.log_file.add("training", logs)
        self.fire("on_log", logs)


def _prefixed(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def _starting_state(plan: Plan, start: Checkpoint | None) -> TrainerState:
    """A resumed state keeps its history, but takes its length and its intervals from today's flags."""
    args = plan.args
    state = read_state(start.path) if start else TrainerState()
    state.max_steps, state.train_batch_size = plan.max_steps, args.per_device_train_batch_size
    state.num_train_epochs = math.ceil(plan.max_steps / plan.steps.per_epoch)
    state.is_local_process_zero = args.local_process_index == 0
    state.is_world_process_zero = args.process_index == 0
    state.compute_steps(args, plan.max_steps)
    return state


def _restored(callbacks: Sequence[Any], saved: Mapping[str, Any]) -> list[TrainerCallback]:
    """Rebuilds each callback whose state a checkpoint holds. Several of one class are saved as a list."""
    states = {name: iter(state if isinstance(state, list) else [state]) for name, state in saved.items()}
    restored = []
    for callback in callbacks:
        if state := next(states.get(type(callback).__name__, iter(())), None):
            callback = type(callback)(**state.get("args", {}))
            for name, value in state.get("attributes", {}).items():
                setattr(callback, name, value)
        restored.append(callback)
    return restored
