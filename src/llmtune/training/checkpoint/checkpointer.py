"""Saves a run's checkpoints, and puts a resumed one back into the live model and optimizer."""

import logging
import math
import random
import time
import uuid
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
import torch
from safetensors.torch import save_file
from transformers import TrainerState
from transformers.trainer_pt_utils import safe_globals

from llmtune.core import atomic
from llmtune.core.upgrade.checkpoints import device_random_state
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import local_shard
from llmtune.errors import UsageError
from llmtune.models.weights import restore_weights
from llmtune.runs.store import checkpoints
from llmtune.runs.store.checkpoints import OBJECTIVE, Checkpoint
from llmtune.runs.store.directory import RunDirectory
from llmtune.training.checkpoint import disk, engine_state
from llmtune.training.checkpoint.resume import problem_of
from llmtune.training.plan import Plan
from llmtune.training.stage import Stage

if TYPE_CHECKING:
    from llmtune.training.trainer import Trainer

logger = logging.getLogger(__name__)

_MINUTES_BETWEEN_SAVES = 15
_TOKENS_READ = 16


class Checkpointer:
    """Every rank must call each method. `start` is the checkpoint that the run resumes from."""

    def __init__(
        self, plan: Plan, directory: RunDirectory, identity: dict[str, Any], start: Checkpoint | None
    ) -> None:
        self._plan, self._args = plan, plan.args
        self.directory, self.identity, self.start = directory, identity, start
        self._saved = (start.step if start else 0, True)  # the step, and whether with the optimizer
        self._seconds, self._saved_at, self._checked_at = _seconds_between_saves(plan), 0.0, 0.0
        self._best: Path | None = None  # once the run has settled on it

    def save_if_due(self, trainer: "Trainer") -> None:
        """Saves before a step if, at the last step's pace, the next chance would come too late."""
        now = time.monotonic()
        is_due = now + (now - self._checked_at) - self._saved_at >= self._seconds
        if self._seconds < math.inf and mesh.all_reduce_max(is_due):
            self.save(trainer, with_optimizer=True, is_timed=True)
        self._checked_at = time.monotonic()

    def save(self, trainer: "Trainer", with_optimizer: bool, is_timed: bool = False) -> None:
        """Writes into a hidden folder, which gets its name once it is whole."""
        plan, directory, state = self._plan, self.directory, trainer.state
        run, stream = directory.path, plan.data.stream
        _locate_best(state, run, coming=state.global_step)
        if self._saved >= (state.global_step, with_optimizer):
            return
        assert_finite(trainer)
        of_stage = _state_of(plan.stage)
        tensors = {name: value.contiguous() for name, value in of_stage.items() if torch.is_tensor(value)}
        progress = trainer.monitor.state_dict() | {
            "micro_batch_tokens": trainer.micro_batch_tokens,
            "objective": {name: value for name, value in of_stage.items() if name not in tensors},
            "stream": stream and stream.state(),
        }
        checkpoint = Checkpoint(
            path=run / checkpoints.folder_name(state.global_step),
            step=state.global_step,
            save_id=mesh.gather(lambda: uuid.uuid4().hex)[0],
            has_optimizer=with_optimizer,
            is_timed=is_timed and self._saved[0] != state.global_step,  # or it replaces a requested one
            overwrote=plan.config.overwrite_output_dir,
            identity=self.identity,
            defaults=plan.defaults,
            progress=progress,
        )
        staged = run / atomic.SCRATCH / checkpoint.path.name

        def write_model() -> None:
            staged.mkdir(parents=True, exist_ok=True)
            directory.save_model(staged, trainer.model, plan.source.tokenizer)

        def write_shard() -> dict[str, str]:
            torch.save(_random_state(self._args.device), _random_state_file(staged))
            return engine_state.save(trainer.engine, staged)

        def publish() -> None:
            if not directory.writes:
                return
            if tensors:
                save_file(tensors, staged / OBJECTIVE)
            trainer.monitor.save_state(staged)
            # Under --save_on_each_node, each node has its own file of one name.
            checkpoint.publish(staged, ChainMap(*written[mesh.rank :], *written))

        def prune() -> None:
            if directory.writes:
                directory.drop_replaced()
                checkpoints.prune(run, disk.checkpoints_to_keep(run, plan.launch), state.best_global_step)

        directory.on_every_rank(write_model)
        written = directory.on_every_rank(write_shard) if with_optimizer else []
        directory.on_every_rank(publish)
        directory.on_every_rank(prune)  # only once every node has the new checkpoint
        self._saved = (state.global_step, with_optimizer)
        self._saved_at = time.monotonic() if with_optimizer else self._saved_at
        trainer.monitor.report.write()
        mesh.barrier()

    def restore(self, trainer: "Trainer") -> None:
        self._saved_at = self._checked_at = time.monotonic()
        if not self.start:
            return
        self._load_weights(trainer, self.start.path)
        engine_state.load(trainer.engine, self.start.path)
        stage_state = self.start.stage_state()
        if trainer.stage.buffer:
            trainer.stage.buffer.load_state_dict(stage_state)
        trainer.stage.load_state_dict(stage_state)
        if stream := self._plan.data.stream:
            stream.restore(self.start.progress["stream"])
        state = trainer.state
        if state.best_model_checkpoint and not Path(state.best_model_checkpoint).is_dir():
            state.best_model_checkpoint = None
        _locate_best(state, self.start.path.parent)

    def restore_random_state(self) -> None:
        """Call this last before the first step. A rank that is new takes another's state."""
        if not self.start:
            return
        if not (file := _random_state_file(self.start.path)).is_file():
            file = min(self.start.path.glob("rng_state*.pth"))
        with safe_globals():
            saved, device = engine_state.read(file), self._args.device
        random.setstate(saved["python"])
        numpy.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["cpu"])
        if device.type != "cpu" and (state := saved.get(device.type)) is not None:
            torch.get_device_module(device).set_rng_state(device_random_state(state, device))

    def settle_on_best(self, trainer: "Trainer") -> int:
        """Acts on the best checkpoint as the flags ask, and returns the step whose weights the model has."""
        args, state = self._args, trainer.state
        if not state.best_model_checkpoint:
            return state.global_step
        best = Path(state.best_model_checkpoint)
        if args.load_best_model_at_end:
            if damage := problem_of(best, args):
                logger.warning("The run keeps its last weights, and not those of %s: %s.", best, damage)
                return state.global_step
            self._load_weights(trainer, best)
        self._best = best
        return int(best.name.rpartition("-")[2]) if args.load_best_model_at_end else state.global_step

    def keep_only_best(self) -> None:
        """Under a limit of 1, removes the newest checkpoint. Call this once the run is saved as finished."""
        if self._args.save_total_limit == 1 and self._best and self._best.parent == self.directory.path:
            for other in checkpoints.complete_checkpoints(self._best.parent):
                if other.path != self._best:
                    atomic.remove(other.path)

    def _load_weights(self, trainer: "Trainer", folder: Path) -> None:
        if trainer.engine.is_sharded:
            engine_state.load_shards(trainer.engine, folder)
        else:
            restore_weights(trainer.model, folder, self._plan.source.nesting)


@torch.no_grad()
def assert_finite(trainer: "Trainer") -> None:
    """Refuses to save ruined weights. They can all be finite, and still so large that the outputs are not."""
    model, was_training = trainer.model, trainer.model.training
    example = Example(0, [TokenSequence.labelled(trainer.plan.data.first_text[:_TOKENS_READ])])
    (output,) = trainer.infer(model, [example])
    model.train(was_training)
    shards = (local_shard(weight) for weight in model.parameters() if weight.requires_grad)
    if not mesh.all_reduce_min(output.is_finite() and all(shard.isfinite().all() for shard in shards)):
        raise UsageError(
            f"The model's weights or outputs are not finite after step {trainer.state.global_step}, so they "
            "are not saved. The run stops, and its checkpoints stay as they are. Lower --learning_rate."
        )


def _state_of(stage: Stage) -> dict[str, Any]:
    state, buffered = stage.state_dict(), stage.buffer.state_dict() if stage.buffer else {}
    if taken := sorted(state.keys() & buffered.keys()):
        raise UsageError(f"The stage's state_dict has the key {taken[0]!r}, which its rollout has too.")
    return buffered | state


def _locate_best(state: TrainerState, run: Path, coming: int | None = None) -> None:
    """Finds the best checkpoint by its step, because the run may have moved."""
    step = state.best_global_step
    if step and ((best := run / checkpoints.folder_name(step)).is_dir() or step == coming):
        state.best_model_checkpoint = str(best)


def _seconds_between_saves(plan: Plan) -> float:
    """By default a run is not saved by time if its flags ask for no checkpoint that could be resumed."""
    minutes, args = plan.config.save_minutes, plan.args
    if minutes is None and args.save_strategy != "no" and not args.save_only_model:
        minutes = _MINUTES_BETWEEN_SAVES
    return 60 * (minutes or math.inf)


def _random_state(device: torch.device) -> Mapping[str, object]:
    state = {"python": random.getstate(), "numpy": numpy.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state()
    return state


def _random_state_file(folder: Path) -> Path:
    return folder / (f"rng_state_{mesh.rank}.pth" if mesh.size > 1 else "rng_state.pth")
