"""Finds, validates and prunes the checkpoints of a run."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load_file

from llmtune.core import atomic, digests
from llmtune.core.file_names import CHECKPOINT_RECORD, MANIFEST
from llmtune.core.upgrade import FORMAT_VERSION
from llmtune.core.upgrade.checkpoints import damaged_without_digests, upgrade_record
from llmtune.errors import UsageError
from llmtune.models.loading import provenance
from llmtune.runs.store import files

logger = logging.getLogger(__name__)

RECORD, OBJECTIVE = CHECKPOINT_RECORD, "objective.safetensors"
_RECORD_DIGEST = "record_digest"


class Incomplete(Exception):
    """The message says what a checkpoint lacks."""


class Checkpoint(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # a logged metric may be NaN

    path: Path = Field(exclude=True)
    format_version: int = FORMAT_VERSION
    step: int
    save_id: str = ""  # the same in the copies that the nodes of one save wrote
    has_optimizer: bool
    overwrote: bool  # the command that made it had --overwrite_output_dir
    identity: dict[str, Any]  # all that a resumed run must have in common with this one
    progress: dict[str, Any]  # llmtune's own state, beside trainer_state.json
    defaults: dict[str, Any] = {}  # that the run chose, and that a resumed one takes over
    adjustable: list[str] = Field(default=[], exclude=True)  # more settings that may change on request
    serial: int = 0  # after going back to an earlier checkpoint, the highest step is not the newest
    is_timed: bool = False  # it was saved for --save_minutes alone, and goes once there is a newer one
    sizes: dict[str, int] = {}
    digests: dict[str, str] = {}

    def is_in(self, run: Path) -> bool:
        return self.path.parent == run

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def stage_state(self) -> dict[str, Any]:
        """Returns what the stage's `state_dict` gave."""
        file = self.path / OBJECTIVE
        return self.progress["objective"] | (load_file(file) if file.is_file() else {})

    def publish(self, staged: Path, written: Mapping[str, str]) -> None:
        """`written` has the digests that the ranks took as they wrote. Only the small files are read here."""
        paths = {
            file.relative_to(staged).as_posix(): file for file in sorted(staged.rglob("*")) if file.is_file()
        }
        self.sizes = {name: file.stat().st_size for name, file in paths.items()}
        known = {**written, **provenance.weight_digests(staged)}
        others = [name for name in paths if name not in known]
        known |= zip(others, digests.of_files(paths[name] for name in others), strict=True)
        self.digests = {name: known[name] for name in paths}
        self.serial = max((other.serial for other in complete_checkpoints(self.path.parent)), default=0) + 1
        record = json.loads(self.model_dump_json())
        record[_RECORD_DIGEST] = digests.of_text(json.dumps(record))
        (staged / RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
        atomic.publish(staged, self.path)

    def damage(self, reader: int = 0, readers: int = 1) -> str | None:
        """Reads one reader's share of the files, and describes the first that is not as it was written."""
        names = sorted(self.sizes, key=self.sizes.__getitem__, reverse=True)[reader::readers]
        if not self.digests:
            return _describe_damage(damaged_without_digests(self.path, names))
        try:
            return _describe_damage(digests.changed(self.path, {name: self.digests[name] for name in names}))
        except OSError as error:
            return f"it cannot be read ({error})"


def _describe_damage(names: list[str]) -> str | None:
    return f"its {names[0]} is damaged" if names else None


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint, and checks its files' sizes, because a copy between machines can be cut short."""
    try:
        record = dict(json.loads((path / RECORD).read_bytes()))
        if (digest := record.pop(_RECORD_DIGEST, None)) and digest != digests.of_text(json.dumps(record)):
            raise Incomplete(f"its {RECORD} is damaged")
        checkpoint = Checkpoint(path=path.resolve(), **upgrade_record(record, path))
    except UsageError:
        raise Incomplete(f"it has no readable {MANIFEST}") from None
    except (OSError, ValueError, TypeError, KeyError):
        raise Incomplete(f"it has no readable {RECORD}") from None
    for name, size in checkpoint.sizes.items():
        if not (path / name).is_file():
            raise Incomplete(f"it has no {name}")
        if (path / name).stat().st_size != size:
            raise Incomplete(f"its {name} is not of the size that was written")
    return checkpoint


def complete_checkpoints(run: Path, aloud: bool = False) -> list[Checkpoint]:
    """Returns the run's complete checkpoints, oldest first."""
    found = []
    for path in files.checkpoint_folders(run):
        try:
            found.append(read_checkpoint(path).model_copy(update={"path": path}))  # a link stays a link
        except Incomplete as problem:
            if aloud:
                logger.warning("Skipping the incomplete %s: %s.", path, problem)
    return sorted(found, key=lambda checkpoint: checkpoint.serial)


def prune(run: Path, limit: int, best_step: int | None) -> None:
    """Removes old checkpoints. The newest and the best stay, even if that is one more than `limit`."""
    others = complete_checkpoints(run)[:-1]
    spare = sorted(
        (other for other in others if other.step != best_step), key=lambda other: not other.is_timed
    )
    surplus = len(others) + 1 - limit if limit > 0 else 0
    for checkpoint in spare[: max(surplus, sum(other.is_timed for other in spare))]:
        atomic.remove(checkpoint.path)
