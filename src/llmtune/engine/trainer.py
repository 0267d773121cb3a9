"""The one trainer. It divides a stage's summed loss by its count over the whole step and all ranks."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import EvalLoopOutput

from llmtune.data.cache import to_examples
from llmtune.data.packing import share_of_rank
from llmtune.data.sequences import Example
from llmtune.engine.arguments import metric_prefix
from llmtune.engine.stage import Loss, Stage
from llmtune.errors import UsageError
from llmtune.models.scorer import Scorer
from llmtune.models.weights import restore_weights
from llmtune.runs.directory import RunDirectory


class StageTrainer(Trainer):
    """Every rank reads each whole step and takes its share of it.

    So no example is repeated to even out a last batch, and the step's units are known without communication.
    """

    control: TrainerControl

    def __init__(
        self, scorer: Scorer, stage: Stage, budget: int, directory: RunDirectory, **kwargs: Any
    ) -> None:
        use_cache = getattr(scorer.config, "use_cache", None)
        super().__init__(model=scorer, data_collator=to_examples, **kwargs)
        scorer.config.use_cache = use_cache  # the Trainer turns it off, and that would be saved
        # Callbacks have the tokenizer by now. The Trainer would write its tokens into the model's config.
        self._tokenizer, self.processing_class = kwargs["processing_class"], None
        self.scorer, self.stage, self.budget, self.directory = scorer, stage, budget, directory
        self._sums: Counter[str] = Counter()  # since the last log
        self._tokens, self._seconds, self._step_began = 0, 0.0, 0.0

    def get_train_dataloader(self) -> DataLoader:
        size, drop_last = self.args.per_device_train_batch_size, self.args.dataloader_drop_last
        return self._loader(self.train_dataset, size, self._get_train_sampler(), drop_last)

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Example]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], int]:
        """The last micro-batch gets the whole step, so that packing and sharing reach across accumulation."""
        self._step_began = time.perf_counter()
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        examples = [example for batch in batches for example in batch]
        self._tokens += sum(example.tokens for example in examples)
        own = self._own_share(examples)
        # The Trainer counts tokens and operations from these two.
        counted = torch.ones(sum(example.tokens for example in own), dtype=torch.bool)
        step = {"own": own, "stand_in": examples[0], "input_ids": counted, "attention_mask": counted}
        idle = {"input_ids": counted[:0]}
        return [idle] * (len(batches) - 1) + [step], sum(map(self.stage.units, examples))

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: int) -> Tensor:
        step_loss = torch.zeros((), device=self.args.device)
        if "own" not in inputs:
            return step_loss
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers have modes
            self.optimizer.train()
        # A rank without examples still has to join the gradient exchange.
        groups = self.scorer.group(inputs["own"], self.budget) or [self.stage.divide(inputs["stand_in"])[:1]]
        # DDP averages the ranks' gradients, and we want their sum.
        weight = self.args.world_size / num_items_in_batch if inputs["own"] else 0.0
        with self.scorer.passing_rows():
            for examples in groups:
                with nullcontext() if examples is groups[-1] else self.accelerator.no_sync(model):
                    loss = weight * self._row_loss(model, examples, self._sums, counts=bool(inputs["own"]))
                    self.accelerator.backward(loss)
                step_loss += loss.detach()
        self._require_finite(self.accelerator.reduce(step_loss, "mean").item())
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0 and self.args.device.type != "cpu":
            torch.accelerator.empty_cache()
        self._seconds += time.perf_counter() - self._step_began
        return step_loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            # The Trainer's own `loss` stays: it is the mean over steps, with any router loss.
            logs = self._metrics(self._sums) | logs | {"tokens_per_second": self._tokens / self._seconds}
            self._sums, self._tokens, self._seconds = Counter(), 0, 0.0
        super().log(logs, start_time)

    def evaluate(self, ignore_keys: list[str] | None = None) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, examples in self.eval_dataset.items():
            metrics |= super().evaluate(examples, metric_key_prefix=metric_prefix(name))
        return metrics

    def get_eval_dataloader(self, eval_dataset: datasets.Dataset) -> DataLoader:
        return self._loader(eval_dataset, self.args.per_device_eval_batch_size, None, drop_last=False)

    @torch.no_grad()
    def evaluation_loop(self, dataloader: DataLoader, metric_key_prefix: str, **_: Any) -> EvalLoopOutput:
        self.scorer.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        sums: Counter[str] = Counter()
        for batch in dataloader:
            own = self._own_share(batch)
            with self.scorer.passing_rows():
                for examples in self.scorer.group(own, self.budget) or [self.stage.divide(batch[0])[:1]]:
                    self._row_loss(self.scorer, examples, sums, counts=bool(own))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self._metrics(sums).items()}
        return EvalLoopOutput(None, None, metrics, num_samples=self.num_examples(dataloader))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            self.directory.save_model(folder, self.scorer.lm, self._tokenizer)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        restore_weights(self.scorer.lm, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        restore_weights(self.scorer.lm, Path(self.state.best_model_checkpoint))

    def _loader(
        self, dataset: datasets.Dataset, size: int, sampler: Sampler | None, drop_last: bool
    ) -> DataLoader:
        args = self.args
        loader = DataLoader(
            dataset,
            batch_size=size * args.world_size,
            sampler=sampler,
            drop_last=drop_last,
            collate_fn=self.data_collator,
            num_workers=args.dataloader_num_workers,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            in_order=args.dataloader_in_order,
        )
        # As for one process: nothing is sharded, but each epoch's order follows from the seed.
        seed = args.seed if args.data_seed is None else args.data_seed
        return prepare_data_loader(
            loader, num_processes=1, process_index=0, use_seedable_sampler=True, data_seed=seed
        )

    def _own_share(self, examples: Sequence[Example]) -> list[Example]:
        own = share_of_rank(examples, self.args.process_index, self.args.world_size)
        return [part for example in own for part in self.stage.divide(example)]

    def _row_loss(
        self, model: nn.Module, examples: list[Example], sums: Counter[str], counts: bool
    ) -> Tensor:
        """The row's summed loss. Its figures are added to `sums` as tensors, which avoids a host sync."""
        scores = model(self.scorer.lay_out(examples).to(self.args.device))
        loss: Loss = self.stage.loss(scores, examples)
        units = sum(map(self.stage.units, examples))
        tallies = {"units": loss.total.new_tensor(units), "loss": loss.total, **loss.tallies}
        for name, tally in tallies.items():
            sums[name] += tally.detach().float() * counts  # type: ignore[assignment]
        return loss.total if scores.router_loss is None else loss.total + scores.router_loss * units

    def _require_finite(self, loss: float) -> None:
        """Going on would replace good checkpoints with ruined weights."""
        if not math.isfinite(loss):
            remedy = "use --bf16 or --fp16 false" if self.args.fp16 else "check the model's weights"
            raise UsageError(
                f"The loss is {loss} at step {self.state.global_step + 1}, so the run stops without saving. "
                f"Lower --learning_rate, or {remedy}."
            )

    def _metrics(self, sums: Counter[str]) -> dict[str, float]:
        totals = self.accelerator.reduce(torch.stack(list(sums.values())), "sum")  # type: ignore[arg-type]
        means = dict(zip(sums, totals.tolist(), strict=True))
        units = means.pop("units")
        return self.stage.metrics({name: total / units for name, total in means.items()})
