"""Finds, validates and prunes the checkpoints of a run."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from llmtune import atomic

logger = logging.getLogger(__name__)

PATTERN = "checkpoint-[0-9]*"
RECORD, TRAINER_STATE, OBJECTIVE = "checkpoint.json", "trainer_state.json", "objective.safetensors"


class Incomplete(Exception):
    """The message says what a checkpoint lacks."""


class Checkpoint(BaseModel):
    path: Path = Field(exclude=True)
    format_version: int = 1  # the first did not record it
    step: int
    has_optimizer: bool
    overwrote: bool  # the command that made it had --overwrite_output_dir
    identity: dict[str, Any]  # all that a resumed run must have in common with this one
    progress: dict[str, Any]  # llmtune's own state, beside trainer_state.json
    serial: int = 0  # after going back to an earlier checkpoint, the highest step is not the newest
    sizes: dict[str, int] = {}

    def is_in(self, run: Path) -> bool:
        return self.path.parent == run

    def publish(self, staged: Path) -> None:
        files = (file for file in sorted(staged.rglob("*")) if file.is_file())
        self.sizes = {file.relative_to(staged).as_posix(): file.stat().st_size for file in files}
        self.serial = max((each.serial for each in whole_checkpoints(self.path.parent)), default=0) + 1
        (staged / RECORD).write_text(self.model_dump_json(indent=2), encoding="utf-8")
        atomic.publish(staged, self.path)


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def folders(run: Path) -> list[Path]:
    """Lists the checkpoint folders, but not a user's copies such as checkpoint-500-keep."""
    return [path for path in sorted(run.glob(PATTERN)) if re.fullmatch(r"checkpoint-\d+", path.name)]


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads and validates a checkpoint, because a copy between machines can be cut short."""
    try:
        checkpoint = Checkpoint(path=path.resolve(), **json.loads((path / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise Incomplete(f"it has no readable {RECORD}") from None
    for name, size in checkpoint.sizes.items():
        if not (path / name).is_file():
            raise Incomplete(f"it has no {name}")
        if (path / name).stat().st_size != size:
            raise Incomplete(f"its {name} is not of the size that was written")
    return checkpoint


def whole_checkpoints(run: Path, aloud: bool = False) -> list[Checkpoint]:
    """Returns the run's complete checkpoints, oldest first."""
    found = []
    for path in folders(run):
        try:
            found.append(read_checkpoint(path).model_copy(update={"path": path}))  # a link stays a link
        except Incomplete as problem:
            if aloud:
                logger.warning("Skipping the incomplete %s: %s.", path, problem)
    return sorted(found, key=lambda checkpoint: checkpoint.serial)


def prune(run: Path, limit: int | None, best_step: int | None) -> None:
    """Removes old checkpoints. The newest and the best stay, even if that is one more than `limit`."""
    if not limit or limit < 0:
        return
    others = whole_checkpoints(run)[:-1]
    spare = [each for each in others if each.step != best_step]
    for checkpoint in spare[: max(len(others) + 1 - limit, 0)]:
        atomic.remove(checkpoint.path)
