"""Reads and writes a run's logs. metrics.jsonl and rollouts.jsonl grow by a JSON line at a time."""

import json
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from llmtune.core import atomic
from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import METRICS, ROLLOUTS, TRAINER_STATE
from llmtune.core.redaction import redact_all
from llmtune.core.upgrade.metrics import metrics_upgrade

if TYPE_CHECKING:  # `llmtune runs` does not wait for torch
    from transformers import TrainerState

RunStatus = Literal["training", "finished", "cancelled", "stopped", "failed"]


@dataclass(frozen=True)
class MetricsLog:
    """Every line has the run's status, so the last one says how the run stands."""

    run: Path
    state: "TrainerState"
    writes: bool

    def begin(self) -> None:
        """Starts the file from the state's history, which leaves out any steps after a resumed checkpoint."""
        if self.writes:
            entries = [self._entry("training", logs) for logs in self.state.log_history]
            with atomic.saving(self.run):
                atomic.write(self.run / METRICS, _lines([*entries, self._entry("training", {})]))

    def add(self, status: RunStatus, logs: Mapping[str, Any]) -> None:
        if self.writes:
            append(self.run / METRICS, [self._entry(status, logs)])

    def _entry(self, status: RunStatus, logs: Mapping[str, Any]) -> dict[str, Any]:
        # JSON has no NaN or infinity.
        values = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in logs.items()
        }
        return {"status": status, "step": self.state.global_step, "max_steps": self.state.max_steps} | values


def append(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    with atomic.saving(path.parent), path.open("ab") as file:
        file.write(_lines(entries))


def read(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill may have cut the last
    return list(map(json.loads, lines))


def read_backwards(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the entries from the last one on, and reads no more of a long log than is asked for."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n")
            while end > 0:
                start = content.rfind(b"\n", 0, end)
                yield json.loads(content[start + 1 : end])
                end = start


def latest_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the entries of a run's metrics.jsonl, from the last one on."""
    return map(metrics_upgrade(path.parent), read_backwards(path))


def read_results(path: Path) -> dict[str, float]:
    """Reads a run's train_results.json."""
    return metrics_upgrade(path.parent)(read_mapping(path))


def read_state(folder: Path) -> "TrainerState":
    from transformers import TrainerState

    state = TrainerState.load_from_json(folder / TRAINER_STATE)
    state.log_history = list(map(metrics_upgrade(folder), state.log_history))
    return state


def rewind_rollouts(run: Path, step: int, is_evaluated: bool) -> None:
    """Forgets the rollouts after the checkpoint that a run resumes from, since they will come again."""
    if entries := read(run / ROLLOUTS):
        # The rollout that is logged at a step feeds the next one.
        remaining = (
            entry for entry in entries if entry["step"] < step + (is_evaluated and entry["split"] == "eval")
        )
        atomic.write(run / ROLLOUTS, _lines(remaining))


def _lines(entries: Iterable[Mapping[str, Any]]) -> bytes:
    text = "".join(json.dumps(redact_all(entry), ensure_ascii=False, default=str) + "\n" for entry in entries)
    return text.encode(errors="backslashreplace")
