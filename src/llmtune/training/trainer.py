"""Runs the training loop, which is the same for every stage and engine."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from accelerate.utils.memory import clear_device_cache

from llmtune.core import out_of_memory
from llmtune.data.batches import share_of_rank
from llmtune.data.examples import Example
from llmtune.distributed import signals
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import gathered, runnable
from llmtune.errors import RewardError, Stopped, UsageError
from llmtune.models.output import Output
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.checkpoint.checkpointer import Checkpointer
from llmtune.training.loss import Evaluation, LossSums, Metrics
from llmtune.training.memory.packer import Packer
from llmtune.training.monitor.monitor import Monitor
from llmtune.training.optimizer import start_engine
from llmtune.training.plan import Plan
from llmtune.training.schedule import evaluation_batches

Item = TypeVar("Item", bound=Example)
Result = TypeVar("Result")

_FOLDS = 50


class Trainer:
    """Every rank has a trainer, and each gets every batch whole. A stage may use its public members."""

    def __init__(
        self, plan: Plan, model: ModelWrapper, packer: Packer, monitor: Monitor, checkpointer: Checkpointer
    ) -> None:
        self.stage, self.model, self.mesh = plan.stage, model, mesh
        self.args, self.state = plan.args, monitor.state
        self.batch_size = plan.steps.size  # over all ranks
        self.is_replaying = False  # `stage.batches` is yielding what was trained before a resume
        self.plan, self.packer, self.monitor, self.checkpointer = plan, packer, monitor, checkpointer
        self.engine = start_engine(model, plan.stage, plan.args, plan.max_steps)

    def train(self) -> Metrics:
        """Trains to the last step, and returns the metrics of the weights that are left in the model."""
        steps_per_epoch = self.plan.steps.per_epoch
        self._begin()
        epoch, done = divmod(self.state.global_step, steps_per_epoch)
        done = 0 if self.args.ignore_data_skip else done

        while not self.monitor.is_over:
            self.monitor.fire("on_epoch_begin")
            for number, batch in enumerate(self._batches(epoch, done), done + 1):
                sums, grad_norm = self._train_step_that_fits(batch)
                self.state.global_step += 1
                self.state.epoch = epoch + number / steps_per_epoch
                self.monitor.end_step(batch, sums, grad_norm, self.stage.after_step(sums.means()))
                self._log_evaluate_save()
                if self.monitor.is_over or self.monitor.control.should_epoch_stop:
                    break
            self.monitor.end_epoch()
            self._log_evaluate_save()
            epoch, done = epoch + 1, 0

        return self._end()

    def train_step(self, batch: Sequence[Example]) -> tuple[LossSums, float | None]:
        """Updates the weights once. The loss is a sum over all micro-batches and ranks, over `total`."""
        stage, engine, sums = self.stage, self.engine, LossSums()
        total = sum(stage.count(part) for example in batch for part in example.parts())
        if not total:
            raise UsageError(f"Step {self.state.global_step + 1} has nothing to train on: its count is 0.")
        scale = mesh.data.size / total  # the engines average over the ranks

        # From here to the update, the host queues work and does not wait for the device.
        engine.set_mode(training=True)
        with engine.model.fast_paths():
            for micro_batch in self.packer.pack(batch, engine.model):
                examples, weight = micro_batch.examples, 0.0 if micro_batch.is_filler else scale
                with self.packer.running(micro_batch):
                    output = engine.module_for(micro_batch.is_last)(micro_batch.tokens)
                    loss, counts = stage.loss(output, examples), list(map(stage.count, examples))
                    objective = weight * (loss.value + output.router_loss(examples, counts))
                    output = output.detach()  # or ZeRO-3 would hold lm_head twice in the backward pass
                    engine.backward(objective, micro_batch.is_last)
                objective = objective / mesh.data.size
                sums.add(examples, output, loss, sum(counts), objective, micro_batch.is_filler)

        sums.all_reduce()
        grad_norm = engine.clip()
        self.monitor.fire("on_pre_optimizer_step")
        engine.step(sums.objective, grad_norm)

        sums.assert_finite(batch, grad_norm, engine, self.state.global_step + 1)
        self.monitor.fire("on_optimizer_step")
        engine.end_step()
        self.packer.end_step()
        return sums, None if grad_norm is None else float(grad_norm)

    def evaluate(self) -> Metrics:
        """Evaluates on each held-out set in turn, and returns the metrics of all."""
        self.engine.set_mode(training=False)
        metrics: Metrics = {}
        for index, (name, examples) in enumerate(self.plan.data.evaluation.items()):
            batches, spans = evaluation_batches(
                examples, {} if index else self.plan.data.held_out_sizes, self.args
            )
            evaluation = self.stage.evaluate(self.monitor.begin_evaluation(batches), self)
            metrics |= self.monitor.end_evaluation(
                name, evaluation.with_sets(spans, len(batches)), len(examples)
            )
        return metrics

    @torch.no_grad()
    def evaluate_loss(self, batches: Iterable[Sequence[Example]]) -> Evaluation:
        """Returns the stage's metrics over these prepared batches."""

        def summarise(sums: Sequence[LossSums]) -> Metrics:
            return self.stage.metrics(LossSums.joined(sums).means())

        by_batch: list[list[LossSums]] = []  # of each example
        for batch in batches:
            parts = [example.parts() for example in batch]
            by_part = iter(self.map_and_gather(self._evaluate_shard, [*itertools.chain(*parts)], split=True))
            by_batch.append([LossSums.joined(next(by_part) for _ in of_example) for of_example in parts])
        sums = list(itertools.chain(*by_batch))
        pair_scores = LossSums.joined(sums).pair_scores()
        return Evaluation(summarise(sums), pair_scores, self.jackknife(sums, summarise), by_batch, summarise)

    def jackknife(
        self, results: Sequence[Result], summarise: Callable[[list[Result]], Metrics]
    ) -> dict[str, list[float]]:
        """With `--eval_jackknife`, returns the metrics with each fold of the examples' results left out."""
        count = min(len(results), _FOLDS)
        if count < 2 or not self.plan.config.eval_jackknife:
            return {}
        replicates = [
            summarise([result for index, result in enumerate(results) if index % count != fold])
            for fold in range(count)
        ]
        names = [name for name in replicates[0] if all(name in metrics for metrics in replicates)]
        return {name: [metrics[name] for metrics in replicates] for name in names}

    @property
    def micro_batch_tokens(self) -> int:
        return self.packer.tokens

    def infer(self, model: ModelWrapper, examples: Sequence[Example]) -> list[Output]:
        """Returns each example's output without gradients, on every rank."""
        work = partial(model.infer, budget=self.micro_batch_tokens)
        return self.map_and_gather(work, examples, split=True)

    def map_and_gather(
        self, work: Callable[[list[Item]], list[Result]], examples: Sequence[Item], split: bool = False
    ) -> list[Result]:
        """Has each rank run the models on its shard, and returns all the results in the examples' order.

        With `split`, the ranks of the sequence axis get one shard, on which they must make the same passes.
        """
        with nullcontext() if split else mesh.with_sequence_axis(1):
            by_rank = self._gather_shards(lambda: self._map_shard(work, examples))
        results = {index: result for shard in by_rank for index, result in shard.items()}
        return [results[index] for index in range(len(examples))]

    def map_and_keep(
        self, work: Callable[[list[Item]], list[Result]], examples: Sequence[Item]
    ) -> dict[int, Result]:
        """Does the same with `split`, for results too large to send. Each rank gets its own, by index."""
        results: dict[int, Result] = {}
        self._gather_shards(lambda: results.update(self._map_shard(work, examples)))  # it shares an error
        return results

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Makes a sharded model whole for the length of the block, unless that was declined."""
        weights = self.model.lm.parameters() if self.plan.config.ds3_gather_for_generation else []
        remedy = "Add --ds3_gather_for_generation false, so that the model need not fit on one device."
        with out_of_memory.advising(remedy), gathered(weights):
            yield

    def _evaluate_shard(self, shard: list[Example]) -> list[LossSums]:
        """Only the jackknife needs each example's loss. Without it, a micro-batch's first has all of it."""
        model, stage, by_example = self.model.eval(), self.stage, self.plan.config.eval_jackknife
        sums = {id(example): LossSums() for example in shard}

        def add(examples: list[Example], output: Output) -> None:
            loss, count = stage.loss(output, examples), sum(map(stage.count, examples))
            sums[id(examples[0])].add(examples, output.detach(), loss, count, loss.value)

        micro_batches = model.group(shard, self.micro_batch_tokens)
        if by_example and mesh.sequence.size > 1:  # whose logits cannot be split by example
            micro_batches = [[example] for example in shard]
        with model.fast_paths():
            for examples in micro_batches:
                output = model(model.collate(examples))
                if by_example:
                    for example, part in zip(examples, output.split(examples), strict=True):
                        add([example], part)
                else:
                    add(examples, output)
        return [total.on_host() for total in sums.values()]

    def _batches(self, epoch: int, done: int) -> Iterator[Sequence[Example]]:
        """Yields an epoch's batches after the first `done`. The run can save and stop between any two."""
        data = self.plan.steps.epoch(
            epoch, done, self.state.global_step, self.checkpointer.directory.note_trained
        )
        batches = iter(self.stage.batches(data, self))
        with self._saving_on_error():
            self.is_replaying = True  # so that the stage reuses the rollout in its buffer
            for _ in itertools.islice(batches, done % self.stage.schedule.updates_per_rollout):
                pass
            self.is_replaying = False

        for index in range(done, self.plan.steps.per_epoch):
            self.checkpointer.save_if_due(self)
            with self._saving_on_error():
                signals.raise_if_received()
                self.monitor.begin_step()
                yielded = next(batches, None)
            batch = data.checked(yielded, index)  # a stage that breaks its schedule has no state worth saving
            if self.stage.looks_ahead and self.state.global_step + 1 < self.state.max_steps:
                with self._saving_on_error():
                    if upcoming := data.peek(index):
                        self.stage.look_ahead(upcoming, self)
            yield batch

    def _train_step_that_fits(self, batch: Sequence[Example]) -> tuple[LossSums, float | None]:
        while True:
            try:
                return self.train_step(batch)
            except out_of_memory.OutOfMemory:
                if not self.packer.make_room(self.model):
                    raise
            # This is outside the handler, whose traceback holds the failed pass's activations.
            self.model.zero_grad()
            clear_device_cache(garbage_collection=True)

    def _begin(self) -> None:
        self.monitor.attach(self.engine)
        self.checkpointer.restore(self)
        self.monitor.begin()
        self.checkpointer.restore_random_state()
        if self.args.eval_on_start and not self.checkpointer.start:
            self.evaluate()
        self._log_evaluate_save()  # whatever a resumed checkpoint was saved ahead of
        if self.monitor.owes_end_of_epoch:
            self.monitor.end_epoch()
            self._log_evaluate_save()

    def _log_evaluate_save(self) -> None:
        monitor, best_by = self.monitor, self.args.metric_for_best_model
        if monitor.control.should_log:
            monitor.log_steps()
        if monitor.control.should_evaluate:
            with self._saving_on_error():
                metrics = self.evaluate()
                if best_by not in (None, *metrics):
                    raise RewardError(f"{best_by} applies to no record, so no model is best.")
            if best_by:
                self.engine.note_evaluation(metrics[best_by])
                monitor.note_best(metrics[best_by])
        if monitor.control.should_save:
            self.checkpointer.save(self, with_optimizer=not self.args.save_only_model)
            monitor.fire("on_save")

    def _end(self) -> Metrics:
        with self._saving_on_error():
            metrics = self.monitor.log_summary()
            step = self.monitor.final_step = self.checkpointer.settle_on_best(self)
            if self.plan.data.evaluation:
                metrics |= self.monitor.evaluation_at(step) or self.evaluate()
        self.monitor.fire("on_train_end")
        return metrics

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """A signal, a failed rollout or a bad record comes on every rank, and leaves the weights unharmed."""
        rewind = self.monitor.mark()
        try:
            yield
        except out_of_memory.OutOfMemory:
            raise  # saving runs the model too
        except (Stopped, UsageError) as error:
            rewind()
            self.checkpointer.save(self, with_optimizer=True)
            if isinstance(error, UsageError) and (step := self.state.global_step):
                error.args = (f"{error}\nStep {step} is saved, and the same command continues from it.",)
            raise

    def _gather_shards(self, work: Callable[[], Result]) -> list[Result]:
        """Returns one result for each rank of the data axis."""
        with self._advising():
            return mesh.gather(work)[:: mesh.sequence.size]

    def _advising(self) -> AbstractContextManager[None]:
        return out_of_memory.advising(out_of_memory.for_micro_batches(self.micro_batch_tokens))

    def _map_shard(
        self, work: Callable[[list[Item]], list[Result]], examples: Sequence[Item]
    ) -> dict[int, Result]:
        indices = {id(example): index for index, example in enumerate(examples)}
        shard = share_of_rank(examples, mesh.data.rank, mesh.data.size)
        # In a split pass, the others wait inside a layer. A rank without memory cannot tell them, and exits.
        advising = self._advising() if mesh.sequence.size == 1 else nullcontext()
        with runnable(self.model, *self.stage.auxiliary_models), advising:
            results = work(shard) if shard else []
        return {indices[id(example)]: result for example, result in zip(shard, results, strict=True)}
