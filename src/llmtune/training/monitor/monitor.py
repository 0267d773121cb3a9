"""Tells callbacks and trackers what the loop does, and keeps its logs."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, ExportableState
from transformers.trainer_utils import TrainerMemoryTracker, speed_metrics

from llmtune.data.examples import Example
from llmtune.distributed.engine import Engine
from llmtune.models.wrapper import Scorer
from llmtune.runs.report.html_report import PairScores
from llmtune.runs.store.logs import MetricsLog
from llmtune.training.loss import Metrics, means_of
from llmtune.training.memory.packer import Pass
from llmtune.training.monitor.alerts import Lookout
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


class Progress:
    """Callbacks steer the loop through `control`, as they do transformers' Trainer.

    `DefaultFlowCallback` sets it by the flags, such as `--eval_steps`. `saved` is a resumed `state_dict`.
    """

    def __init__(
        self,
        plan: Plan,
        state: TrainerState,
        engine: Engine[Scorer],
        callbacks: Sequence[TrainerCallback],
        metrics_log: MetricsLog,
        saved: Mapping[str, Any],
    ) -> None:
        self.memory = TrainerMemoryTracker(plan.args.skip_memory_metrics)
        self.memory.start()
        self.control, self.pair_scores = TrainerControl(), PairScores(**saved.get("pair_scores", {}))
        self._args, self._state, self._file = plan.args, state, metrics_log
        self._step_size, self._loss_total = plan.steps.size, saved.get("loss", 0.0)
        self._weights = engine.model.lm.num_parameters(exclude_embeddings=True)
        self._began, self._first = time.time(), (state.global_step, state.num_input_tokens_seen)
        self._interval = _Interval(**saved.get("interval", {}))
        # A checkpoint may come before an evaluation that its step asked for, or before the epoch's end.
        self._owed = saved.get("owed", {})
        self.ended_epoch_at = saved.get("ended_epoch_at", state.global_step)
        self.lookout = Lookout(
            plan.stage.signs, state.max_steps, plan.stage.schedule.steps_per_draw, saved.get("lookout", {})
        )
        if plan.args.restore_callback_states_from_checkpoint:
            callbacks = _restored(callbacks, state.stateful_callbacks)
        self._handler = CallbackHandler(
            [DefaultFlowCallback, *callbacks],
            engine.model,
            plan.source.tokenizer,
            engine.optimizer,
            engine.scheduler,
        )
        self._handler.train_dataloader = plan.steps.loader
        self.fire("on_init_end")
        self.memory.stop_and_update_metrics()

    def fire(self, event: str, *details: Any) -> None:
        self.control = getattr(self._handler, event)(self._args, self._state, self.control, *details)

    def begin(self) -> None:
        self.fire("on_train_begin")
        for name, is_owed in self._owed.items():
            setattr(self.control, name, is_owed)

    def end_epoch(self) -> None:
        self.ended_epoch_at = self._state.global_step
        self.fire("on_epoch_end")

    def mark(self) -> Callable[[], None]:
        """Returns a function that forgets what is logged from here on, for work that will be done again."""
        history, control = self._state.log_history, self.control
        length, should_evaluate = len(history), control.should_evaluate

        def rewind() -> None:
            del history[length:]
            control.should_evaluate = should_evaluate

        return rewind

    def add_step(
        self,
        examples: Sequence[Example],
        passes: Sequence[Pass],
        loss: float,
        sums: Mapping[str, float],
        further: Mapping[str, float],
        norm: Tensor | float | None,
        rate: float,
        seconds: float,
    ) -> None:
        interval, tokens = self._interval, sum(example.tokens for example in examples)
        interval.losses.append(loss)
        for name, total in sums.items():
            interval.sums[name] = interval.sums.get(name, 0.0) + total
        for name, value in further.items():
            interval.further.setdefault(name, []).append(value)
        interval.last = ({} if norm is None else {"grad_norm": float(norm)}) | {"learning_rate": rate}
        interval.tokens, interval.seconds = interval.tokens + tokens, interval.seconds + seconds
        self._loss_total += loss
        self._state.total_flos += 6.0 * tokens * self._weights
        if self._args.include_num_input_tokens_seen != "no":
            self._state.num_input_tokens_seen += tokens
        for each in passes:
            if each.pair_scores is not None:
                self.pair_scores.add_trained(each.pair_scores.tolist())

    def log_steps(self, metrics_of: Callable[[Metrics], Metrics]) -> None:
        """Logs the steps since the last log. `loss` is their mean, with any router loss."""
        interval, self._interval = self._interval, _Interval()
        if not interval.losses:
            return
        further = {name: statistics.fmean(values) for name, values in interval.further.items()}
        logs = metrics_of(means_of(interval.sums) | further) | {"loss": statistics.fmean(interval.losses)}
        logs |= interval.last | {"tokens_per_second": interval.tokens / interval.seconds}
        if self._args.include_num_input_tokens_seen != "no":
            tokens = self._state.num_input_tokens_seen - self._first[1]
            logs |= speed_metrics("train", self._began, num_tokens=tokens)
        self.log(logs)

    def log(self, logs: Metrics) -> None:
        logs["epoch"] = self._state.epoch
        if self._args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self._state.num_input_tokens_seen
        self._state.log_history.append(logs | {"step": self._state.global_step})
        self._file.add("training", logs)
        self.fire("on_log", logs)

    def following(self, batches: DataLoader) -> Iterator[list[Example]]:
        self._handler.eval_dataloader = batches
        for batch in batches:
            yield batch
            self.fire("on_prediction_step")

    def add_evaluation(self, metrics: Metrics, pair_scores: list[list[float]]) -> None:
        self.pair_scores.add_held_out(pair_scores, self._state.global_step)
        self.log(logs := dict(metrics))
        self.fire("on_evaluate", logs)

    def note_evaluation(self, metric: float) -> None:
        """Keeps track of the step at which `--metric_for_best_model` was best."""
        args, state, sign = self._args, self._state, 1 if self._args.greater_is_better else -1
        is_best = sign * metric > (-math.inf if state.best_metric is None else sign * state.best_metric)
        if is_best:
            state.best_metric = metric
            state.best_global_step = None if args.save_strategy == "no" else state.global_step
        if args.save_strategy == "best":
            self.control.should_save = is_best

    def summary(self) -> Metrics:
        """Sums up the run. The speeds are of this process's steps, and the loss is of all."""
        state, steps = self._state, self._state.global_step - self._first[0]
        speeds = speed_metrics("train", self._began, num_samples=steps * self._step_size, num_steps=steps)
        return speeds | {
            "total_flos": state.total_flos,
            "train_loss": self._loss_total / max(state.global_step, 1),
        }

    def state_dict(self) -> dict[str, Any]:
        evaluates = self.control.should_evaluate
        return {
            "loss": self._loss_total,
            "pair_scores": vars(self.pair_scores),
            "interval": vars(self._interval),
            "owed": {"should_evaluate": evaluates, "should_save": evaluates and self.control.should_save},
            "ended_epoch_at": self.ended_epoch_at,
            "lookout": self.lookout.state_dict(),
        }

    def callback_states(self) -> dict[str, Any]:
        exportable = [
            each for each in (*self._handler.callbacks, self.control) if isinstance(each, ExportableState)
        ]
        return TrainerState(stateful_callbacks=exportable).stateful_callbacks


def evaluation_at(state: TrainerState, step: int) -> Metrics:
    logs = (entry for entry in state.log_history if entry["step"] == step)
    return {name: value for entry in logs for name, value in entry.items() if name.startswith("eval_")}


def _restored(callbacks: Sequence[Any], saved: Mapping[str, Any]) -> list[TrainerCallback]:
    """Rebuilds each callback whose state a checkpoint holds. Several of one class are saved as a list."""
    states = {name: iter(each if isinstance(each, list) else [each]) for name, each in saved.items()}
    restored = []
    for callback in callbacks:
        if state := next(states.get(type(callback).__name__, iter(())), None):
            callback = type(callback)(**state.get("args", {}))
            for name, value in state.get("attributes", {}).items():
                setattr(callback, name, value)
        restored.append(callback)
    return restored
