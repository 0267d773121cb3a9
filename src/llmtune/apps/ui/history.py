"""Follows a run's metrics.jsonl, so that a long log is read once."""

import functools
import json
import threading
from pathlib import Path

from llmtune.core.file_names import MANIFEST
from llmtune.core.upgrade.metrics import metrics_upgrade
from llmtune.runs.report.charts import Chart
from llmtune.runs.report.curves import Curves

_FIRST = ("reward", "loss", "accuracy", "kl", "completion_length")
_BLOCK_BYTES = 1 << 20


class History:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._charts: list[Chart] = []
        self._restart(None)

    def charts(self) -> list[Chart]:
        """Reads what is new. The same list comes back for as long as nothing is."""
        with self._lock:
            if not self._path.exists():
                return []
            with self._path.open("rb") as file:
                # A run that resumes replaces the file, without the steps after its checkpoint.
                # A run that takes a deleted one's name may also get its inode, but it has newer settings.
                status, manifest = self._path.stat(), self._path.with_name(MANIFEST)
                identity = status.st_ino, manifest.stat().st_mtime_ns if manifest.exists() else 0
                if identity != self._file or status.st_size < self._read:
                    self._restart(identity)
                known = file.seek(self._read)
                while lines := [line for line in file.readlines(_BLOCK_BYTES) if line.endswith(b"\n")]:
                    self._add(lines)
                    file.seek(self._read)
            if self._read > known:
                self._charts = self._curves.charts(_FIRST)
            return self._charts

    def seconds_left(self, step: int, max_steps: int) -> float | None:
        """Goes by the pace since the run last started, which is when it wrote its settings."""
        if step <= self._first_step or not self._path.exists():
            return None
        spent = self._path.stat().st_mtime - self._path.with_name(MANIFEST).stat().st_mtime
        return spent / (step - self._first_step) * (max_steps - step)

    def _restart(self, file: tuple[int, int] | None) -> None:
        self._file, self._read, self._first_step = file, 0, 0
        self._curves, self._charts = Curves(), list[Chart]()

    def _add(self, lines: list[bytes]) -> None:
        entries = list(map(metrics_upgrade(self._path.parent), json.loads(b"[%s]" % b",".join(lines))))
        self._curves.add(entries)
        self._read += sum(map(len, lines))
        # A start is logged with nothing but the status and the steps.
        starts = [entry["step"] for entry in entries if len(entry) == 3 and entry["status"] == "training"]
        self._first_step = starts[-1] if starts else self._first_step


history_of = functools.lru_cache(maxsize=16)(History)
