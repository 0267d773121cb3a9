"""Runs the training loop, which is the same for every stage and engine."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers.trainer_utils import speed_metrics

from llmtune.data.examples import Example
from llmtune.distributed import mesh, signals
from llmtune.distributed.engine import Engine
from llmtune.errors import RewardError, RolloutError, Stopped, UsageError
from llmtune.models.wrapper import Scorer
from llmtune.training.arguments import metric_prefix
from llmtune.training.checkpoint.checkpointer import Checkpointer
from llmtune.training.loading import Assembly
from llmtune.training.loss import Metrics, Objective, means_of
from llmtune.training.memory.packer import Accumulator, Pass
from llmtune.training.monitor.monitor import Progress, evaluation_at
from llmtune.training.plan import Plan
from llmtune.training.schedule import evaluation_batches

_RECORDS_NAMED = 32


def train(
    plan: Plan,
    assembly: Assembly,
    engine: Engine[Scorer],
    progress: Progress,
    checkpointer: Checkpointer,
) -> Metrics:
    """Trains to the last step, and returns the metrics of the weights that are left in the model.

    A step's loss is the objective's sum over all micro-batches and ranks, divided by its count of units.
    """
    objective, runtime, steps = assembly.setup.objective, assembly.runtime, plan.steps
    args, state = runtime.args, runtime.state

    def forward_backward(model: nn.Module, examples: list[Example], weight: float, is_last: bool) -> Pass:
        batch = engine.model.collate(examples)
        scores = model(batch)
        loss, units = objective.loss(scores, examples), sum(map(objective.units, examples))
        weighted = weight * (loss.total + units * scores.router_loss)
        engine.backward(weighted, is_last)
        return Pass.of(examples, batch, scores, loss, units, weighted)

    @contextmanager
    def saving_on(kind: type[UsageError]) -> Iterator[None]:
        """A signal and this kind of error come on every rank, and leave the weights as the last step did."""
        rewind = progress.mark()
        try:
            yield
        except (Stopped, kind) as error:
            rewind()
            checkpointer.save(with_optimizer=True)
            if isinstance(error, UsageError) and state.global_step:
                error.args = (
                    f"{error}\nStep {state.global_step} is saved, and the same command continues from it.",
                )
            raise

    def is_before_draw(place: int) -> bool:
        ends_draw = (place + 1) % plan.stage.schedule.steps_per_draw == 0
        return ends_draw and state.global_step + 1 < state.max_steps

    def log_evaluate_save() -> None:
        if progress.control.should_log:
            progress.log_steps(objective.metrics)
        if progress.control.should_evaluate:
            with saving_on(RolloutError):
                metrics = evaluate(plan, assembly, engine, progress)
                if args.metric_for_best_model not in (None, *metrics):
                    raise RewardError(
                        f"{args.metric_for_best_model} applies to no record, so no model is best."
                    )
            if args.metric_for_best_model:
                engine.note_evaluation(metrics[args.metric_for_best_model])
                progress.note_evaluation(metrics[args.metric_for_best_model])
        if progress.control.should_save:
            checkpointer.save(with_optimizer=not args.save_only_model)
            progress.fire("on_save")

    accumulator = Accumulator(
        forward_backward, engine, runtime, plan.launch.may_lower_budget, assembly.may_checkpoint_more
    )
    epoch, first = divmod(state.global_step, steps.per_epoch)
    first = 0 if args.ignore_data_skip else first
    progress.memory.start()
    progress.begin()
    checkpointer.restore_random_state()
    if args.eval_on_start and not checkpointer.start:
        evaluate(plan, assembly, engine, progress)
    log_evaluate_save()  # whatever a resumed checkpoint was saved ahead of
    progress.control.should_training_stop |= bool(objective.stop_reason)
    is_over = state.global_step >= state.max_steps or objective.stop_reason
    if progress.ended_epoch_at != state.global_step and (is_over or state.global_step % steps.per_epoch == 0):
        progress.end_epoch()
        log_evaluate_save()

    while state.global_step < state.max_steps and not progress.control.should_training_stop:
        progress.fire("on_epoch_begin")
        draws, upcoming = steps.draws(epoch, first), None
        for place in range(first, steps.per_epoch):
            checkpointer.save_if_due()
            with saving_on(UsageError):  # a stream may come to a bad record hours into the run
                signals.raise_if_received()
                drawn = upcoming or next(draws)
                upcoming = next(draws, None) if objective.looks_ahead and is_before_draw(place) else None
            progress.fire("on_step_begin")
            began, rate = time.perf_counter(), engine.learning_rate
            with saving_on(RolloutError):
                examples = objective.prepare(drawn, runtime, place % plan.stage.schedule.steps_per_draw)
                if upcoming:
                    objective.look_ahead(upcoming, runtime)

            # From here to the update, the host queues work and does not wait for the device.
            engine.set_mode(training=True)
            units = sum(objective.units(part) for example in examples for part in example.parts())
            passes = accumulator.run(examples, weight=mesh.count() / units)  # the engines average the ranks
            totals = engine.accelerator.reduce(sum(each.stacked_sums() for each in passes), "sum")
            norm = engine.clip()
            progress.fire("on_pre_optimizer_step")
            engine.update(totals[0], norm)

            sums = dict(zip(passes[0].sums, totals.tolist(), strict=True))
            loss, seconds = sums.pop("weighted_loss") / mesh.count(), time.perf_counter() - began
            _require_finite(loss, norm, passes, examples, objective, engine, state.global_step + 1)
            progress.fire("on_optimizer_step")
            engine.end_step()
            accumulator.share_budget()

            state.global_step, state.epoch = state.global_step + 1, epoch + (place + 1) / steps.per_epoch
            further = objective.after_step(means_of(sums))
            progress.add_step(examples, passes, loss, sums, further, norm, rate, seconds)
            progress.lookout.see(state.global_step, objective.metrics(means_of(sums) | further))
            if objective.stop_reason:
                progress.control.should_training_stop = progress.control.should_log = True
            progress.fire("on_step_end")
            log_evaluate_save()
            if args.torch_empty_cache_steps and state.global_step % args.torch_empty_cache_steps == 0:
                clear_device_cache()
            if progress.control.should_epoch_stop or progress.control.should_training_stop:
                break
        progress.end_epoch()
        log_evaluate_save()
        epoch, first = epoch + 1, 0

    with saving_on(RolloutError):
        metrics = progress.summary()
        progress.memory.stop_and_update_metrics(metrics)
        progress.log(metrics)
        step = checkpointer.settle_on_best()
        if plan.data.evaluation:
            metrics |= evaluation_at(state, step) or evaluate(plan, assembly, engine, progress)
    progress.fire("on_train_end")
    return metrics


def evaluate(plan: Plan, assembly: Assembly, engine: Engine[Scorer], progress: Progress) -> Metrics:
    """Evaluates on each set in turn, and returns the metrics of all."""
    engine.set_mode(training=False)
    found: Metrics = {}
    for name, examples in plan.data.evaluation.items():
        began, prefix, batches = time.time(), metric_prefix(name), evaluation_batches(examples, plan.args)
        evaluation = assembly.setup.objective.evaluate(progress.following(batches), assembly.runtime)
        metrics = {f"{prefix}_{metric}": value for metric, value in evaluation.metrics.items()}
        metrics |= speed_metrics(prefix, began, num_samples=len(examples), num_steps=len(batches))
        progress.add_evaluation(metrics, evaluation.pair_scores)
        found |= metrics
    return found


def _require_finite(
    loss: float,
    norm: Tensor | float | None,
    passes: Sequence[Pass],
    examples: Sequence[Example],
    objective: Objective[Any],
    engine: Engine[Scorer],
    step: int,
) -> None:
    """Stops the run, because going on would replace good checkpoints with ruined weights."""

    def stop(what: str, indices: list[int]) -> NoReturn:
        numbers = [str(index + 1) for index in sorted(set(indices or (each.index for each in examples)))]
        named = ", ".join(numbers[:_RECORDS_NAMED]) + (", ..." if len(numbers) > _RECORDS_NAMED else "")
        remedy = "use --bf16 or --fp16 false" if engine.args.fp16 else "check the model's weights"
        raise UsageError(
            f"The {what} is not finite at step {step}, on records {named} (counted from 1). The run stops, "
            f"and its checkpoints stay as they are. Check those records, lower --learning_rate, or {remedy}."
        )

    if not math.isfinite(loss):
        own = [
            example.index
            for each in passes
            for example, scores in zip(each.examples, each.scores.by_example(each.examples), strict=True)
            if not objective.loss(scores, [example]).total.isfinite()
        ]
        stop("loss", [index for indices in mesh.gather(lambda: own) for index in indices])
    # fp16 skips a step that overflows, and lowers its scale. DeepSpeed may skip one, or give a norm of -1.
    if not engine.args.fp16 and (engine.has_skipped or not 0 <= float(norm or 0) < math.inf):
        stop("gradient", [])
