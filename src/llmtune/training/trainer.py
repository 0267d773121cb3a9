"""The one trainer. It divides a stage's summed loss by its count over the whole step and all ranks."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import datasets
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import TrainerCallback, TrainerControl
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import EvalLoopOutput

from llmtune.data.examples import Example, to_examples
from llmtune.distributed import ranks
from llmtune.errors import UsageError
from llmtune.training import zero
from llmtune.training.arguments import data_seed, metric_prefix
from llmtune.training.gradient import Gradient, Pass
from llmtune.training.plan import Plan
from llmtune.training.saving import SavingTrainer
from llmtune.training.signals import Signals, Stopped
from llmtune.training.stage import means_of
from llmtune.training.steps import StepSampler

_ROWS_NAMED = 32


class _Step(NamedTuple):
    """What a step has computed. It stays on the device until the step ends."""

    began: float
    passes: list[Pass]
    totals: Tensor  # the loss, then each tally, summed over all ranks


class _AfterUpdate(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        self._action()


class StageTrainer(SavingTrainer):
    """Every rank reads each whole step and takes its share of it.

    So no example is repeated to even out a last batch, and the step's units are known without communication.
    """

    control: TrainerControl
    _step: _Step

    def __init__(self, plan: Plan, callbacks: list[Any]) -> None:
        self.stage, self.stream, self.signals = plan.stage, plan.data.stream, Signals()
        runtime, args = plan.stage.runtime, plan.args
        model = zero.model_for_engine(runtime.scorer, runtime.frozen) if args.deepspeed else runtime.scorer
        use_cache = getattr(model.config, "use_cache", None)
        data = plan.data.train, plan.data.evaluation or None
        callbacks = [_AfterUpdate(self._after_update), *callbacks]
        super().__init__(model, args, to_examples, *data, plan.source.tokenizer, callbacks=callbacks)
        # The Trainer would leave its marks in the saved config: no cache, and the tokenizer's tokens.
        model.config.use_cache, self.processing_class = use_cache, None
        unset_hf_deepspeed_config()
        if (self.is_deepspeed_enabled, self.is_fsdp_enabled) != (bool(args.deepspeed), bool(args.fsdp)):
            raise UsageError("accelerate did not start the engine that was asked for. Check its settings.")
        may_checkpoint = plan.asked_checkpointing is None and model.supports_gradient_checkpointing
        self._gradient = Gradient(
            self.stage, model, self.accelerator, plan.launch.may_lower_budget, may_checkpoint
        )
        self._norm: Tensor | float | None = None  # of the step's gradient
        self._step_size = plan.step_size
        self._step_rows: list[int] = []
        self._sums: dict[str, float] = defaultdict(float)  # since the last log
        self._further: dict[str, list[float]] = defaultdict(list)  # a stage's figures for each of those steps
        self._tokens, self._seconds = 0, 0.0

    def get_train_dataloader(self) -> DataLoader:
        if self.stream:  # it only counts the steps
            self._steps_per_epoch = self.args.max_steps
            return DataLoader(range(self.args.max_steps), generator=torch.Generator())  # type: ignore[arg-type]
        order, drop_last = self._get_train_sampler(), self.args.dataloader_drop_last
        steps = StepSampler(order, self._step_size, self.stage.pace, drop_last)
        self._steps_per_epoch = len(steps)
        return self._loader(self.train_dataset, steps)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is not None:  # under DeepSpeed the Trainer asks twice
            return self.optimizer
        optimizer = super().create_optimizer(model)
        for module, rate in self.stage.learning_rates().items():
            own = set(module.parameters())
            for group in list(optimizer.param_groups):
                if moved := [weight for weight in group["params"] if weight in own]:
                    group["params"] = [weight for weight in group["params"] if weight not in own]
                    optimizer.add_param_group(group | {"params": moved, "lr": rate})
        return optimizer

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Example]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], None]:
        """The last step has now been logged and evaluated, so a run can stop here and lose nothing."""
        if number := self.signals.received_by_any_rank():
            self.save_checkpoint(with_optimizer=True)
            raise Stopped(number)
        drawn, pace = next(epoch_iterator), self.stage.pace
        if self.stream:
            size = self._step_size * pace.batches
            try:
                drawn = self.stream.take(self.state.global_step // pace.steps_per_draw * size, size)
            except UsageError:  # a bad row, which may be hours into the run
                self.save_checkpoint(with_optimizer=True)
                raise
        return [{"drawn": drawn}], None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: None) -> Tensor:
        began = time.perf_counter()
        step_of_draw = self.state.global_step % self._steps_per_epoch % self.stage.pace.steps_per_draw
        examples = self.stage.step_examples(inputs["drawn"], step_of_draw, self.state)
        self._step_rows = [example.row for example in examples]
        model.train()
        self._set_optimizer_mode("train")
        passes = self._gradient.accumulate(model, examples)
        own = (
            torch.stack([each.loss, *(tally.float() for tally in each.tallies.values())]) for each in passes
        )
        self._step = _Step(began, passes, self.accelerator.reduce(sum(own), "sum"))
        # The Trainer counts tokens and operations from these two.
        own_tokens = sum(example.tokens for example in self.stage.runtime.own_share(examples))
        inputs["input_ids"] = inputs["attention_mask"] = torch.ones(own_tokens, dtype=torch.bool)
        self._tokens += sum(example.tokens for example in examples)
        return torch.stack([each.loss for each in passes]).sum()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            # The Trainer's own `loss` stays: it is the mean over steps, with any router loss.
            speed = {"tokens_per_second": self._tokens / self._seconds}
            further = {name: statistics.fmean(figures) for name, figures in self._further.items()}
            logs = self.stage.metrics(means_of(self._sums) | further) | logs | speed
            self._further.clear()
            self._sums, self._tokens, self._seconds = defaultdict(float), 0, 0.0
        if "train_loss" in logs:  # the Trainer's leaves out the steps before a resume
            logs["train_loss"] = self.loss_total / self.state.global_step
        super().log(logs, start_time)

    def evaluate(self, ignore_keys: list[str] | None = None) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, examples in self.eval_dataset.items():
            metrics |= super().evaluate(examples, metric_key_prefix=metric_prefix(name))
        return metrics

    def get_eval_dataloader(self, eval_dataset: datasets.Dataset) -> DataLoader:
        size = self.args.per_device_eval_batch_size * self.args.world_size
        return self._loader(
            eval_dataset, BatchSampler(SequentialSampler(eval_dataset), size, drop_last=False)
        )

    def evaluation_loop(self, dataloader: DataLoader, metric_key_prefix: str, **_: Any) -> EvalLoopOutput:
        def batches() -> Iterator[list[Example]]:
            for batch in dataloader:
                yield batch
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)

        self._set_optimizer_mode("eval")
        figures = self.stage.evaluate(batches(), self.state)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        return EvalLoopOutput(None, None, metrics, num_samples=self.num_examples(dataloader))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | float | None = None) -> Tensor | float:
        self._norm = norm = super()._get_grad_norm(model, grad_norm)
        if not self._updates_unread:
            self._end_step()
        elif not self.args.fp16:  # whose scaler does the same
            is_finite = (self._step.totals[0] + norm).isfinite()
            self.optimizer.optimizer.found_inf = (~is_finite).float()
        return norm

    @property
    def _updates_unread(self) -> bool:
        """A fused optimizer can skip a ruinous update on the device, so the host need not wait before it."""
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        return not is_sharded and self.args.optim == "adamw_torch_fused"

    def _after_update(self) -> None:
        if self._updates_unread:
            self._end_step()

    def _loader(self, dataset: datasets.Dataset, batches: BatchSampler) -> DataLoader:
        args = self.args
        loader = DataLoader(
            dataset,
            batch_sampler=batches,
            collate_fn=self.data_collator,
            num_workers=args.dataloader_num_workers,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # or each epoch would draw on the one that dropout resumes from
        )
        # As for one process: nothing is sharded, but each epoch's order follows from the seed.
        return prepare_data_loader(
            loader, num_processes=1, process_index=0, use_seedable_sampler=True, data_seed=data_seed(args)
        )

    def _set_optimizer_mode(self, mode: str) -> None:
        if callable(switch := getattr(self.optimizer, mode, None)):  # schedule-free optimizers have modes
            switch()

    def _end_step(self) -> None:
        """This is the one place where a step waits for the device."""
        passes, norm = self._step.passes, self._norm
        loss, *totals = self._step.totals.tolist()
        self._seconds += time.perf_counter() - self._step.began
        self.loss_total += loss / self.args.world_size
        sums = dict(zip(passes[0].tallies, totals, strict=True))
        self._gradient.share_budget()
        if not math.isfinite(loss):
            found = ranks.gather(lambda: self._gradient.rows_not_finite(passes))
            self._stop_not_finite("loss", [row for rows in found for row in rows] or self._step_rows)
        # fp16 skips a step that overflows and lowers its scale. DeepSpeed may skip one, or give -1.
        was_skipped = self.is_deepspeed_enabled and self.accelerator.optimizer_step_was_skipped
        if not self.args.fp16 and (was_skipped or (norm is not None and not 0 <= norm < math.inf)):
            self._stop_not_finite("gradient", self._step_rows)
        for each in passes:
            if not each.is_stand_in:
                self.stage.observe(each.scores, each.examples)
        for name, figure in self.stage.after_step(means_of(sums)).items():
            self._further[name].append(figure)
        for name, total in sums.items():
            self._sums[name] += total
        if self.stage.stop_reason:
            self.control.should_training_stop = self.control.should_log = True
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0 and self.args.device.type != "cpu":
            torch.accelerator.empty_cache()

    def _stop_not_finite(self, what: str, rows: Iterable[int]) -> NoReturn:
        """Going on would replace good checkpoints with ruined weights."""
        self.write_report()  # its curves show what led here
        numbers = [str(row + 1) for row in sorted(set(rows))]
        named = ", ".join(numbers[:_ROWS_NAMED] + ["..."] * (len(numbers) > _ROWS_NAMED))
        remedy = "use --bf16 or --fp16 false" if self.args.fp16 else "check the model's weights"
        raise UsageError(
            f"The {what} is not finite at step {self.state.global_step + 1}, on data rows {named} (counted "
            f"from 1). The run stops, and its checkpoints stay as they are. Check those rows, lower "
            f"--learning_rate, or {remedy}."
        )
