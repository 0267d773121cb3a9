"""The one trainer. It divides a stage's summed loss by its count over the whole step and all ranks."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import EvalLoopOutput

from llmtune.data.cache import to_examples
from llmtune.data.sequences import Example
from llmtune.engine.arguments import metric_prefix
from llmtune.engine.stage import Stage, means_of
from llmtune.engine.steps import StepSampler
from llmtune.errors import UsageError
from llmtune.models.weights import restore_weights
from llmtune.runs.directory import RunDirectory, read_stage_state


class StageTrainer(Trainer):
    """Every rank reads each whole step and takes its share of it.

    So no example is repeated to even out a last batch, and the step's units are known without communication.
    """

    control: TrainerControl

    def __init__(self, stage: Stage, directory: RunDirectory, **kwargs: Any) -> None:
        self.stage, self.scorer, self.directory = stage, stage.runtime.scorer, directory
        use_cache = getattr(self.scorer.config, "use_cache", None)
        tokenizer = stage.source.tokenizer
        super().__init__(self.scorer, stage.runtime.args, to_examples, processing_class=tokenizer, **kwargs)
        # The Trainer would leave its marks in the saved config: no cache, and the tokenizer's tokens.
        self.scorer.config.use_cache, self.processing_class = use_cache, None
        self._step_size = self.args.per_device_train_batch_size * self.args.world_size
        self._sums: dict[str, float] = defaultdict(float)  # since the last log
        self._tokens, self._seconds, self._step_began = 0, 0.0, 0.0

    def get_train_dataloader(self) -> DataLoader:
        order, drop_last = self._get_train_sampler(), self.args.dataloader_drop_last
        steps = StepSampler(order, self._step_size, self.stage.pace, drop_last)
        self._steps_per_epoch = len(steps)
        return self._loader(self.train_dataset, steps)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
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
    ) -> tuple[list[dict[str, Any]], int]:
        self._step_began = time.perf_counter()
        step_of_draw = self.state.global_step % self._steps_per_epoch % self.stage.pace.steps_per_draw
        examples = self.stage.step_examples(next(epoch_iterator), step_of_draw, self.state)
        self._tokens += sum(example.tokens for example in examples)
        own = [
            part for example in self.stage.runtime.own_share(examples) for part in self.stage.divide(example)
        ]
        # The Trainer counts tokens and operations from these two.
        counted = torch.ones(sum(example.tokens for example in own), dtype=torch.bool)
        step = {"own": own, "stand_in": examples[0], "input_ids": counted, "attention_mask": counted}
        return [step], sum(map(self.stage.units, examples))

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: int) -> Tensor:
        model.train()
        self._set_optimizer_mode("train")
        # A rank without examples still has to join the gradient exchange.
        counts = bool(inputs["own"])
        own = inputs["own"] or self.stage.divide(inputs["stand_in"])[:1]
        groups = self.scorer.group(own, self.stage.runtime.budget)
        # DDP averages the ranks' gradients, and we want their sum.
        weight = counts * self.args.world_size / num_items_in_batch
        step_loss = torch.zeros((), device=self.args.device)
        sums: dict[str, Tensor] = {}  # kept on the device, which avoids a host sync for each row
        with self.scorer.passing_rows():
            for examples in groups:
                with nullcontext() if examples is groups[-1] else self.accelerator.no_sync(model):
                    scores = model(self.scorer.lay_out(examples).to(self.args.device))
                    tallies = self.stage.tally(self.stage.loss(scores, examples), examples)
                    loss = weight * (tallies["loss"] + tallies["units"] * scores.router_loss)
                    self.accelerator.backward(loss)
                step_loss += loss.detach()
                sums = {name: sums.get(name, 0) + tally.detach() * counts for name, tally in tallies.items()}
        self._end_step(sums)
        return step_loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            # The Trainer's own `loss` stays: it is the mean over steps, with any router loss.
            speed = {"tokens_per_second": self._tokens / self._seconds}
            logs = self.stage.metrics(means_of(self._sums)) | logs | speed
            self._sums, self._tokens, self._seconds = defaultdict(float), 0, 0.0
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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            self.directory.save_model(folder, self.scorer, self.stage.source.tokenizer, self.stage.state())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        restore_weights(self.scorer, Path(resume_from_checkpoint))
        if self.stage.state():
            self.stage.restore(read_stage_state(Path(resume_from_checkpoint)))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        restore_weights(self.scorer, Path(self.state.best_model_checkpoint))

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
        )
        # As for one process: nothing is sharded, but each epoch's order follows from the seed.
        seed = args.seed if args.data_seed is None else args.data_seed
        return prepare_data_loader(
            loader, num_processes=1, process_index=0, use_seedable_sampler=True, data_seed=seed
        )

    def _set_optimizer_mode(self, mode: str) -> None:
        if callable(switch := getattr(self.optimizer, mode, None)):  # schedule-free optimizers have modes
            switch()

    def _end_step(self, own_sums: dict[str, Tensor]) -> None:
        totals = self.accelerator.reduce(torch.stack([each.float() for each in own_sums.values()]), "sum")
        sums = dict(zip(own_sums, totals.tolist(), strict=True))
        if not math.isfinite(sums["loss"]):  # going on would replace good checkpoints with ruined weights
            remedy = "use --bf16 or --fp16 false" if self.args.fp16 else "check the model's weights"
            raise UsageError(
                f"The loss is {sums['loss']} at step {self.state.global_step + 1}, so the run stops without "
                f"saving. Lower --learning_rate, or {remedy}."
            )
        further = self.stage.after_step(means_of(sums))
        for name, total in (sums | {name: mean * sums["units"] for name, mean in further.items()}).items():
            self._sums[name] += total
        if self.stage.stop_reason:
            self.control.should_training_stop = self.control.should_log = True
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0 and self.args.device.type != "cpu":
            torch.accelerator.empty_cache()
        self._seconds += time.perf_counter() - self._step_began
