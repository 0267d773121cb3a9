"""Saves a run's checkpoints, and puts a resumed one back into the live model and optimizer."""

import logging
import math
import random
import time
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file
from transformers import TrainingArguments
from transformers.trainer_pt_utils import safe_globals

from llmtune.core import atomic
from llmtune.core.config.yaml_files import FORMAT_VERSION
from llmtune.core.file_names import TRAINER_STATE
from llmtune.distributed import mesh
from llmtune.distributed.engine import Engine, read
from llmtune.models.weights import restore_weights
from llmtune.models.wrapper import Scorer
from llmtune.runs.report.html_report import Report
from llmtune.runs.store import checkpoints
from llmtune.runs.store.checkpoints import OBJECTIVE, Checkpoint
from llmtune.training.checkpoint import disk
from llmtune.training.checkpoint.resume import Resumption, damage_of
from llmtune.training.loading import Assembly
from llmtune.training.monitor.monitor import Progress
from llmtune.training.plan import Plan
from llmtune.training.soundness import require_sound

logger = logging.getLogger(__name__)

_MINUTES_BETWEEN_SAVES = 15


class Checkpointer:
    """Every rank must call each method."""

    def __init__(
        self,
        plan: Plan,
        assembly: Assembly,
        engine: Engine[Scorer],
        progress: Progress,
        report: Report,
        resumption: Resumption,
    ) -> None:
        self._plan, self._engine, self._progress, self._report = plan, engine, progress, report
        self._objective, self._runtime = assembly.setup.objective, assembly.runtime
        self._directory, self._resumption, self.start = report.directory, resumption, resumption.checkpoint
        self._saved = (self._runtime.state.global_step, True)  # the step, and whether with the optimizer
        self._saved_at = self._asked_at = time.monotonic()
        self._seconds = _seconds_between_saves(plan)
        self._best: Path | None = None  # once the run has settled on it

    def save_if_due(self) -> None:
        """Saves before a step if, at the last step's pace, the next chance would come too late."""
        now = time.monotonic()
        is_due = now + (now - self._asked_at) - self._saved_at >= self._seconds
        if self._seconds < math.inf and mesh.highest(is_due):
            self.save(with_optimizer=True, is_timed=True)
        self._asked_at = time.monotonic()

    def save(self, with_optimizer: bool, is_timed: bool = False) -> None:
        """Writes into a hidden folder, which gets its name once it is whole."""
        run, args, state = self._directory.path, self._runtime.args, self._runtime.state
        self._locate_best(run, coming=state.global_step)
        if self._saved >= (state.global_step, with_optimizer):
            return
        require_sound(self._plan, self._runtime)
        objective, stream = self._objective.state_dict(), self._plan.data.stream
        tensors = {name: value for name, value in objective.items() if isinstance(value, torch.Tensor)}
        own = {
            "budget": self._runtime.budget,
            "objective": {name: value for name, value in objective.items() if name not in tensors},
            "stream": stream and stream.state(),
        }
        checkpoint = Checkpoint(
            path=run / checkpoints.folder_name(state.global_step),
            format_version=FORMAT_VERSION,
            step=state.global_step,
            has_optimizer=with_optimizer,
            is_timed=is_timed
            and self._saved[0] != state.global_step,  # or it replaces one that was asked for
            overwrote=self._plan.config.overwrite_output_dir,
            identity=self._resumption.identity,
            defaults=self._plan.defaults,
            progress=self._progress.state_dict() | own,
        )
        staged = run / atomic.SCRATCH / checkpoint.path.name

        def write_model() -> None:
            staged.mkdir(parents=True, exist_ok=True)
            self._directory.save_model(staged, self._runtime.scorer, self._plan.source.tokenizer)

        def write_shard() -> dict[str, str]:
            torch.save(_random_state(args.device), _random_state_file(staged))
            return self._engine.save(staged)

        def publish() -> None:
            if not args.should_save:
                return
            if tensors:
                save_file(tensors, staged / OBJECTIVE)
            self.save_state(staged)
            # Under --save_on_each_node, each node has its own file of one name.
            checkpoint.publish(staged, ChainMap(*written[mesh.index() :], *written))
            self._directory.drop_replaced()
            checkpoints.prune(run, disk.checkpoints_to_keep(run, self._plan.launch), state.best_global_step)

        self._directory.on_every_rank(write_model)
        written = self._directory.on_every_rank(write_shard) if with_optimizer else []
        self._directory.on_every_rank(publish)
        self._saved = (state.global_step, with_optimizer)
        self._saved_at = time.monotonic() if with_optimizer else self._saved_at
        self._report.write()
        mesh.wait()

    def save_state(self, folder: Path) -> None:
        self._runtime.state.stateful_callbacks = self._progress.callback_states()
        self._runtime.state.save_to_json(folder / TRAINER_STATE)

    def restore(self) -> None:
        if not self.start:
            return
        self._load_weights(self.start.path)
        self._engine.load(self.start.path)
        self._objective.load_state_dict(self._resumption.progress["objective"])
        if stream := self._plan.data.stream:
            stream.restore(self._resumption.progress["stream"])
        state = self._runtime.state
        if state.best_model_checkpoint and not Path(state.best_model_checkpoint).is_dir():
            state.best_model_checkpoint = None
        self._locate_best(self.start.path.parent)

    def restore_random_state(self) -> None:
        """Call this last before the first step. Another number of processes has none to restore."""
        if not (self.start and (file := _random_state_file(self.start.path)).is_file()):
            return
        with safe_globals():
            saved, device = read(file), self._runtime.args.device
        random.setstate(saved["python"])
        numpy.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["cpu"])
        if device.type != "cpu" and (own := saved.get(device.type)) is not None:
            # Format version 1 has a list, of every device's state.
            torch.get_device_module(device).set_rng_state(own[device.index] if isinstance(own, list) else own)

    def settle_on_best(self) -> int:
        """Acts on the best checkpoint as the flags ask, and returns the step whose weights the model has."""
        args, state = self._runtime.args, self._runtime.state
        if not state.best_model_checkpoint:
            return state.global_step
        best = Path(state.best_model_checkpoint)
        if args.load_best_model_at_end:
            if damage := _damage(best, args):
                logger.warning("The run keeps its last weights, and not those of %s: %s.", best, damage)
                return state.global_step
            self._load_weights(best)
        self._best = best
        return int(best.name.rpartition("-")[2]) if args.load_best_model_at_end else state.global_step

    def keep_only_best(self) -> None:
        """Under a limit of 1, removes the newest checkpoint. Call this once the run is saved as finished."""
        if (
            self._runtime.args.save_total_limit == 1
            and self._best
            and self._best.parent == self._directory.path
        ):
            for other in checkpoints.whole_checkpoints(self._best.parent):
                if other.path != self._best:
                    atomic.remove(other.path)

    def _load_weights(self, folder: Path) -> None:
        if self._engine.is_sharded:
            self._engine.load_shards(folder)
        else:
            restore_weights(self._runtime.scorer, folder, self._plan.source.nesting)

    def _locate_best(self, run: Path, coming: int | None = None) -> None:
        """Finds the best checkpoint by its step, because the run may have moved."""
        step = self._runtime.state.best_global_step
        if step and ((best := run / checkpoints.folder_name(step)).is_dir() or step == coming):
            self._runtime.state.best_model_checkpoint = str(best)


def _seconds_between_saves(plan: Plan) -> float:
    """By default a run is not saved by time if its flags ask for no checkpoint that could be resumed."""
    minutes, args = plan.config.save_minutes, plan.args
    if minutes is None and args.save_strategy != "no" and not args.save_only_model:
        minutes = _MINUTES_BETWEEN_SAVES
    return 60 * (minutes or math.inf)


def _damage(folder: Path, args: TrainingArguments) -> str | None:
    def lack() -> str | None:
        try:
            checkpoints.read_checkpoint(folder)
        except checkpoints.Incomplete as problem:
            return str(problem)
        return None

    problem = next(filter(None, mesh.gather(lack)), None)
    return problem or damage_of(checkpoints.read_checkpoint(folder), args)


def _random_state(device: torch.device) -> Mapping[str, object]:
    state = {"python": random.getstate(), "numpy": numpy.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state()
    return state


def _random_state_file(folder: Path) -> Path:
    return folder / (f"rng_state_{mesh.index()}.pth" if mesh.count() > 1 else "rng_state.pth")
