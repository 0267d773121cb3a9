"""The trainer's half that saves and resumes."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from llmtune.data.stream import Stream
from llmtune.distributed import ranks
from llmtune.models.weights import restore_weights
from llmtune.runs import atomic, checkpoints
from llmtune.runs.checkpoints import Checkpoint
from llmtune.runs.directory import RunDirectory
from llmtune.runs.html_report import Report
from llmtune.training import fsdp, zero
from llmtune.training.stage import Stage


class SavingTrainer(Trainer):
    stage: Stage
    stream: Stream | None
    loss_total = 0.0  # over all steps, with those before a resume

    def run(
        self, directory: RunDirectory, report: Report, identity: dict[str, Any], start: Checkpoint | None
    ) -> dict[str, float]:
        self._directory, self._report, self._identity, self._start = directory, report, identity, start
        self._saved = (start.step if start else 0, True)  # the step, and whether with the optimizer
        if start:
            self.args.eval_on_start = False  # that has been done
            self.loss_total = start.progress["loss"]
            self.stage.restore(start.progress["stage"])
            if self.stream:
                self.stream.restore(start.progress["stream"])
        if not (start and start.is_in(directory.path)):
            self.write_report()
        return self.train(str(start.path) if start else None).metrics

    def save_checkpoint(self, with_optimizer: bool) -> None:
        """All ranks write into a hidden folder, which gets its name once it is whole."""
        run, state = self._directory.path, self.state
        self.store_flos()
        self._find_best(run, coming=state.global_step)
        if self._saved >= (state.global_step, with_optimizer):
            return
        name = checkpoints.folder_name(state.global_step)
        checkpoint = Checkpoint(
            path=run / name,
            step=state.global_step,
            has_optimizer=with_optimizer,
            overwrote=self.stage.config.overwrite_output_dir,
            identity=self._identity,
            progress={
                "loss": self.loss_total,
                "budget": self.stage.runtime.budget,
                "stage": self.stage.state(),
                "stream": self.stream and self.stream.state(),
            },
        )
        with atomic.saving(run):
            staged = atomic.staging(run, name)
            self.save_model(str(staged))
            if with_optimizer:
                self._save_optimizer_and_scheduler(str(staged))
                self._save_scaler(str(staged))
                self._save_rng_state(str(staged))
            ranks.wait()
            if self.args.should_save:
                self._save_state(staged)
                checkpoint.publish(staged)
                checkpoints.prune(run, self.args.save_total_limit, state.best_global_step)
        self._saved = (state.global_step, with_optimizer)
        self.write_report()
        ranks.wait()

    def write_report(self, results: dict[str, str] | None = None) -> None:
        if self.args.should_save:
            with atomic.saving(self._directory.path):
                self._report.write(self.state, self.stage.distributions(), results)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        self._directory.save_model(folder, self.stage.runtime.scorer, self.stage.source.tokenizer)

    def _save_checkpoint(self, model: nn.Module, trial: None) -> None:
        self.save_checkpoint(with_optimizer=not self.args.save_only_model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.is_deepspeed_enabled:
            zero.save_engine(self.model_wrapped, Path(output_dir))
        elif self.is_fsdp_enabled:
            fsdp.save_shards(self.model, self.optimizer, Path(output_dir))
        else:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        if self.args.should_save and isinstance(self.lr_scheduler, torch.optim.lr_scheduler.LRScheduler):
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self.is_fsdp_enabled and fsdp.has_shards(Path(checkpoint)):
            fsdp.load_optimizer(self.optimizer, Path(checkpoint))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_state(self, folder: Path) -> None:
        stateful: dict[str, list[dict[str, Any]]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                stateful.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks = {
            name: each if each[1:] else each[0] for name, each in stateful.items()
        }
        self.state.save_to_json(folder / TRAINER_STATE_NAME)

    def _find_best(self, run: Path, coming: int | None = None) -> None:
        """By its step, because the run may have moved."""
        step = self.state.best_global_step
        if step and ((best := run / checkpoints.folder_name(step)).is_dir() or step == coming):
            self.state.best_model_checkpoint = str(best)

    def _init_training_state(self, max_steps: int, *others: Any) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, *others)
        # Or the checkpoint's intervals would beat a changed --save_steps.
        self.state.compute_steps(self.args, max_steps)
        self.state.is_world_process_zero = self.is_world_process_zero()
        if self._start:
            self._find_best(self._start.path.parent)
        return position

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        if self.is_fsdp_enabled:
            runtime = self.stage.runtime
            fsdp.shard(runtime.scorer, runtime.frozen, self.accelerator.state.fsdp_plugin)
        if not (resume_from_checkpoint and self.is_deepspeed_enabled):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        zero.load_engine(self.model_wrapped, resume_from_checkpoint)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        return prepared

    def _run_epoch(self, **arguments: Any) -> None:
        # Resumed from its last step, the Trainer would take one more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(**arguments)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.is_fsdp_enabled:
            restore_weights(self.stage.runtime.scorer, Path(resume_from_checkpoint))
        elif fsdp.has_shards(Path(resume_from_checkpoint)):
            fsdp.load_weights(self.model, Path(resume_from_checkpoint))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled:
            zero.load_engine(self.model_wrapped, self.state.best_model_checkpoint)
        else:
            self._load_from_checkpoint(self.state.best_model_checkpoint)
