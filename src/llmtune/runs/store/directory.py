"""Decides which files in a run directory are llmtune's, and when they may be replaced."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from llmtune.core import atomic
from llmtune.core.config.yaml_files import as_manifest, is_run, read_settings
from llmtune.core.file_names import EVALUATIONS, FINAL, MANIFEST, REPLACED, RESULTS, SAMPLES
from llmtune.core.redaction import redact, without_credentials
from llmtune.data.examples import Example
from llmtune.data.images.reader import ImageReader
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import whole_on_host
from llmtune.errors import UsageError
from llmtune.models.loading import provenance
from llmtune.models.loading.lineage import Adapter
from llmtune.models.loading.locations import Location, read_json
from llmtune.models.loading.nesting import Nesting
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.spare import spare_weights
from llmtune.models.weights import save_weights, small_parameters
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.store import checkpoints, files, logs, parents
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.runs.store.kept_base import settle_base
from llmtune.runs.store.trained_records import TrainedRecords

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_IDENTITY = ".identity.json"
_WHOLE = ".whole"  # marks that all of a replaced run has been set aside
_MOVED_LAST = ("config.json", "adapter_config.json", RESULTS)  # without these, nothing loads a half-moved run


class RunDirectory:
    """Every rank has a run directory, and the ranks that write hold its lock."""

    def __init__(self, path: str, overwrite: bool, writes: bool) -> None:
        self.path, self.writes, self._overwrite = Path(path).resolve(), writes, overwrite
        self.is_finished = (self.path / RESULTS).exists() and not (self.path / FINAL).exists()
        self._base: Location | None = None
        self._base_stamps: provenance.Stamps = {}
        self._adapters: Sequence[Adapter] = ()
        self.nesting: Nesting | None = None  # of the adapter's base
        self._spare: dict[str, Tensor] = {}
        self._images: ImageReader | None = None
        self._first_model: dict[str, Any] | None = None
        self._trained_records = TrainedRecords()
        foreign = mesh.gather(lambda: [] if is_run(self.path) else files.written(self.path))
        if found := next(filter(None, foreign), None):
            raise UsageError(
                f"{path} is not an llmtune run, and a run would replace its {found[0].name}. "
                "Choose another --output_dir."
            )
        self.refuse_if_finished()

    def on_every_rank(self, write: Callable[[], Result]) -> list[Result]:
        """Waits for all ranks' writing, however long it takes. If one cannot write, all get its error."""
        return mesh.gather_without_limit(atomic.saving(self.path)(write))

    def refuse_if_finished(self) -> None:
        if mesh.all_reduce_max(self.is_finished) and not self._overwrite:
            raise UsageError(
                f"{self.path} holds a run already, which is finished and is left as it is. Choose another "
                "--output_dir, or replace it with --overwrite_output_dir."
            )

    def refuse_to_start_over(self, has_checkpoint: bool) -> None:
        """Refuses to start over if that would lose the run that is here, unless the user asked for it."""
        if self._overwrite or not is_run(self.path):
            return
        if files.find(self.path, files.WEIGHTS) or has_checkpoint:
            raise UsageError(
                f"{self.path} holds a run already, which this command does not continue. Choose another "
                "--output_dir, or replace it with --overwrite_output_dir."
            )
        logger.info("The unfinished run in %s has no whole checkpoint, so it starts again.", self.path)

    def refuse_as_input(self, source: ModelSource) -> None:
        for location in (source.base, *(adapter.at for adapter in source.adapters)):
            if location and source.in_memory is None and Path(location.name).is_relative_to(self.path):
                top = Path(location.name).relative_to(self.path).parts[:1]
                if not top or self.path / top[0] in files.written(self.path):
                    raise UsageError(
                        f"--output_dir would replace a model that the run reads, {location.name}. "
                        "Choose another."
                    )

    def begin(
        self, settings: Mapping[str, Any], samples: str, start: Checkpoint | None, is_evaluated: bool
    ) -> None:
        """Removes the run that was here, unless it continues. Call this when only training can fail."""
        if not self.writes:
            return
        was_run = is_run(self.path)
        continues = start and start.is_in(self.path)
        # A damaged checkpoint may still hold weights that are worth having.
        spared = [] if self._overwrite else files.checkpoint_folders(self.path)
        if self.is_finished and not continues:
            self._set_aside()
        stale = list(self.path.glob(EVALUATIONS)) if was_run else []  # they are of weights that will change
        stale += files.find(self.path, [RESULTS, FINAL]) if continues else files.written(self.path)
        for path in stale:
            if path not in spared:
                atomic.remove(path)
        atomic.write(self.path / MANIFEST, as_manifest(without_credentials(settings)))
        parents.keep(self.path)
        atomic.write(self.path / SAMPLES, redact(samples))
        if start:
            self._trained_records.resume(start.path)
            logs.rewind_rollouts(self.path, start.step, is_evaluated)

    def _set_aside(self) -> None:
        for path in [*self.path.glob(EVALUATIONS), *files.written(self.path)]:
            (target := self.path / REPLACED / path.relative_to(self.path)).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.replace(target)
        (self.path / REPLACED / _WHOLE).touch()

    def drop_replaced(self) -> None:
        if (self.path / REPLACED).exists():
            atomic.remove(self.path / REPLACED)

    def settle_base(self, model: PreTrainedModel | PeftModel, source: ModelSource, is_changed: bool) -> None:
        self._adapters, self._images = source.adapters, source.images
        self._first_model = provenance.first_model(source.location, source.origin, source.options)
        is_resumed = bool(self._trained_records)  # then its parents count already, and may be gone
        if self.writes and not (source.options.train_from_scratch or is_resumed):
            self._trained_records.add_model(source)
        if isinstance(model, PeftModel):
            self._base = settle_base(self.path, model, source, is_changed, self.writes)
            self._base_stamps = provenance.stamp_base(self._base, source.options) if self.writes else {}
            # A base that the run has saved anew is the language model alone.
            is_nested = source.nesting and "text_config" in read_json(
                self._base, "config.json", source.options
            )
            self.nesting = source.nesting if is_nested else None
        elif self.writes:
            self._spare = spare_weights(source)

    def note_trained(self, examples: Sequence[Example]) -> None:
        if self.writes:
            self._trained_records.add(examples)

    def save_model(self, folder: Path, model: ModelWrapper, tokenizer: PreTrainedTokenizerBase) -> None:
        """Saves the model. Every rank must call this, because the weights may be sharded."""
        with whole_on_host(model, small_parameters(model), self.writes):
            if self.writes:
                folder.mkdir(parents=True, exist_ok=True)
                written = save_weights(model, folder, self._base, self._adapters, self.nesting, self._spare)
                tokenizer.save_pretrained(folder)
                if self._images:
                    self._images.save(folder)
                provenance.write_record(folder, self._base_stamps, written, self._first_model)
                self._trained_records.save(folder)
                if folder.resolve() != self.path:
                    shutil.copy(self.path / MANIFEST, folder)

    def commit(self, staged: Path, results: Mapping[str, float] | None, identity: Mapping[str, Any]) -> None:
        """Commits the final files in one rename. Without `results` the run stays unfinished."""
        if results is not None:
            (staged / RESULTS).write_text(json.dumps(results, indent=2) + "\n")
        (staged / _IDENTITY).write_text(json.dumps(identity))
        atomic.publish(staged, self.path / FINAL)

    def complete_publishing(self) -> dict[str, Any] | None:
        """Completes a final save that was killed. If that finishes the run, returns the run's identity."""

        def complete() -> dict[str, Any] | None:
            self.move_in()
            is_finished = self.writes and (self.path / RESULTS).exists()
            return json.loads((final / _IDENTITY).read_bytes()) if is_finished else None

        final = self.path / FINAL
        if not mesh.all_reduce_min(final.is_dir() or not self.writes):  # every node must have committed
            return None
        identity = next(filter(None, self.on_every_rank(complete)), None)
        self.is_finished = self.is_finished or bool(identity)
        return identity

    def end_publishing(self) -> None:
        """Call this once the log has the run's outcome. Until then, the same command completes the run."""
        if self.writes:
            atomic.remove(self.path / FINAL)
            if (self.path / RESULTS).exists():
                parents.release(self.path)

    def move_in(self) -> None:
        """Call this once every node has committed the final files."""
        if not self.writes:
            return
        self.drop_replaced()
        final = self.path / FINAL
        names = sorted(path.name for path in final.iterdir() if path.name != _IDENTITY)
        for name in sorted(names, key=lambda name: _MOVED_LAST.index(name) if name in _MOVED_LAST else -1):
            atomic.publish(final / name, self.path / name)


def restore_replaced(run: Path) -> None:
    """Puts back a run whose replacement has saved nothing. After a kill, this may be called again."""
    if not (replaced := run / REPLACED).exists():
        return
    with atomic.saving(run):
        if (replaced / _WHOLE).exists():
            if checkpoints.complete_checkpoints(run) or (run / FINAL).exists():
                atomic.remove(replaced)
                return
            for path in files.written(run):
                atomic.remove(path)
            (replaced / _WHOLE).unlink()
        for path in reversed([*replaced.glob(EVALUATIONS), *files.written(replaced)]):
            (target := run / path.relative_to(replaced)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        atomic.remove(replaced)
    logger.warning("The run that was to replace %s saved nothing, so the earlier one is back.", run)


def unfinished_settings(path: Path) -> dict[str, Any]:
    """Returns the settings of the unfinished run in this folder, or nothing if there is none."""
    return read_settings(path / MANIFEST) if is_run(path) and not (path / RESULTS).exists() else {}
