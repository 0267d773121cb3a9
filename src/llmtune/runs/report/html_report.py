"""Writes a run's report, which leads with its result."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerState

from llmtune.core import atomic
from llmtune.core.config.yaml_files import read_settings
from llmtune.core.file_names import MANIFEST, REPORT, ROLLOUTS, SAMPLES, WARNINGS
from llmtune.core.redaction import redact_all
from llmtune.errors import first_line
from llmtune.runs.report import charts, pages
from llmtune.runs.report.curves import Curves
from llmtune.runs.store import logs
from llmtune.runs.store.directory import RunDirectory
from llmtune.runs.store.outcome import costs_in, results_in

logger = logging.getLogger(__name__)

_STEPS_WITH_COMPLETIONS, _PAIRS_SHOWN = 8, 512


@dataclass
class PairScores:
    """Keeps the latest scores of chosen and rejected completions, for the report's histograms."""

    trained: list[list[float]] = field(default_factory=list)
    held_out: list[list[float]] = field(default_factory=list)
    evaluated_at: int | None = None  # the step

    def add_trained(self, pairs: list[list[float]]) -> None:
        self.trained = (self.trained + pairs)[-_PAIRS_SHOWN:]

    def add_held_out(self, pairs: list[list[float]], step: int) -> None:
        other_sets = self.held_out if step == self.evaluated_at else []
        self.held_out, self.evaluated_at = (other_sets + pairs)[-_PAIRS_SHOWN:], step

    def histograms(self) -> list[charts.Chart]:
        titles = {
            "scores of the last pairs trained on": self.trained,
            f"scores of held-out pairs at step {self.evaluated_at}": self.held_out,
        }
        return [
            charts.histograms(title, dict(zip(("chosen", "rejected"), zip(*pairs, strict=True), strict=True)))
            for title, pairs in titles.items()
            if pairs
        ]


@dataclass(frozen=True)
class RunReport:
    directory: RunDirectory
    state: TrainerState
    summary: dict[str, str]
    warnings: Sequence[str]  # about the data
    progress_metrics: Sequence[str]  # the metrics to chart first
    pair_scores: PairScores
    alerts: Collection[str] = ()  # the warnings about the metrics, so far

    def write(self, metrics: Mapping[str, float] | None = None) -> None:
        """Writes the page anew. It calls the run unfinished until it is given the final metrics."""
        if self.directory.writes:
            with atomic.saving(run := self.directory.path):
                atomic.write(run / REPORT, self._render(run, metrics).encode(errors="backslashreplace"))
                if warnings := [*self.warnings, *self.alerts]:
                    atomic.write(run / WARNINGS, json.dumps(redact_all(warnings), indent=2) + "\n")

    def _render(self, run: Path, metrics: Mapping[str, float] | None) -> str:
        curves = Curves(self.state.log_history).charts(self.progress_metrics)
        histograms = self.pair_scores.histograms()
        return pages.render(
            REPORT,
            name=run.name,
            state=self.state,
            is_finished=metrics is not None,
            results=self._results(metrics),
            costs={name: f"{value:.5g}" for name, value in costs_in(metrics or {}).items()},
            summary=self.summary,
            warnings=[*self.warnings, *self.alerts],
            charts=_drawn(
                (*curves[: len(self.progress_metrics)], *histograms, *curves[len(self.progress_metrics) :])
            ),
            colours=charts.COLOURS,
            completions=_completions(run / ROLLOUTS),
            samples=_samples(run / SAMPLES),
            settings={name: str(value) for name, value in read_settings(run / MANIFEST).items()},
        )

    def _results(
        self, metrics: Mapping[str, float] | None
    ) -> dict[str, tuple[float, Mapping[str, Any] | None]]:
        """Returns each result, or so far each latest value, with the first log that has it."""
        history = self.state.log_history
        latest = {
            name: value
            for log in history
            for name, value in log.items()
            if name.startswith("eval_") or name in self.progress_metrics
        }
        return {
            name: (value, next((log for log in history if name in log), None))
            for name, value in results_in(metrics or latest).items()
        }


def _drawn(plotted: tuple[charts.Chart, ...]) -> list[tuple[charts.Chart, str]]:
    try:
        return list(zip(plotted, charts.as_svg(plotted), strict=True))
    except Exception as error:  # such as a wrong MPLBACKEND, which is no reason to stop training
        logger.warning("%s has no charts, because matplotlib failed: %s", REPORT, first_line(error))
        return []


def _samples(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _completions(journal: Path) -> dict[int, list[dict[str, Any]]]:
    """Returns the logged completions of a few steps, evenly spread from the first to the last."""
    by_step = defaultdict(list)
    for entry in logs.read(journal):
        by_step[entry["step"]].append(entry)
    steps, count = sorted(by_step), _STEPS_WITH_COMPLETIONS
    chosen = [steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)] if steps else []
    return {step: by_step[step] for step in chosen}
