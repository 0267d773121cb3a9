"""Shows a run's progress, and says how it ended."""

import html
import logging
import shlex
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from transformers import (
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from llmtune.core.console import notebook_bar, open_console, say
from llmtune.core.file_names import MANIFEST, REPORT
from llmtune.core.text import printable
from llmtune.distributed.mesh import mesh
from llmtune.errors import Stopped
from llmtune.runs.store.manifest import has_objects
from llmtune.runs.store.outcome import results_in
from llmtune.training.monitor.monitor import Monitor
from llmtune.training.monitor.next_commands import next_commands
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)


def in_one_line(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in results_in(metrics).items())


def describe_ending(monitor: Monitor) -> str | None:
    """Says why the run has ended early, and whose weights it saves if not the last step's."""
    state, sentences = monitor.state, []
    if reason := monitor.stop_reason:
        sentences.append(f"The run ended at step {state.global_step} of {state.max_steps}: {reason}.")
    if monitor.final_step != state.global_step:
        sentences.append(f"The saved weights are those of step {monitor.final_step}, the best.")
    return " ".join(sentences) or None


def say_outcome(plan: Plan, metrics: Mapping[str, float], monitor: Monitor, is_cancelled: bool) -> None:
    for report in plan.data.train_reports if plan.data.stream else []:
        for warning in report.warnings():
            logger.warning("In all, %s", warning)
    if ending := describe_ending(monitor):
        logger.log(logging.WARNING if monitor.stop_reason else logging.INFO, "%s", ending)
    if grave_warning := monitor.alerts.grave_warning:
        logger.warning("%s", grave_warning)
    outcome = (
        "Cancelled" if is_cancelled else "Ended, but learned next to nothing" if grave_warning else "Done"
    )
    say(f"{outcome}: {in_one_line(metrics)}")
    _say_where(plan)
    if is_cancelled:
        _say_how_to_resume(plan)
        return
    say("What may come next:")
    for words in next_commands(plan):
        say(f"  {shlex.join(['llmtune', *words])}", "bold")


def say_stopped(plan: Plan, stop: Stopped, step: int) -> None:
    say(f"{stop.signal.name} stopped the run after step {step}, and no step is lost.")
    _say_where(plan)
    _say_how_to_resume(plan)


def _say_where(plan: Plan) -> None:
    run = str(plan.config.output_dir)
    say(f"Saved in {shlex.quote(run)}. The report is {shlex.quote(str(Path(run, REPORT)))}")


def _say_how_to_resume(plan: Plan) -> None:
    """The saved settings can repeat the command, unless it had a secret or an object in memory."""
    config = plan.config
    if has_objects(config) or mesh.size > 1 or config.hub_token or config.push_to_hub:
        say("Run the same command again to continue.", "bold")
    else:
        command = shlex.join(["llmtune", str(Path(plan.args.output_dir, MANIFEST))])
        say(f"Run the same command again to continue, or:\n  {command}", "bold")


class ProgressDisplay(TrainerCallback):
    """Shows a bar on a terminal or in a notebook, and a line for each log anywhere else."""

    def __init__(self, progress_metrics: Sequence[str], plain: bool) -> None:
        self._progress_metrics, self._is_plain = progress_metrics, plain
        console = open_console()
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            disable=plain or not console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=3600,  # a step can outlast the default of 30 seconds
        )
        self._task = self._bar.add_task("")
        self._began, self._first_step = 0.0, 0
        self._notebook_bar: Any = None

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._began, self._first_step = time.monotonic(), state.global_step
        self._bar.reset(self._task, total=state.max_steps, completed=state.global_step)
        self._bar.start()
        self._notebook_bar = None if self._is_plain else notebook_bar(state.max_steps, state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._bar.update(self._task, completed=state.global_step)
        if self._notebook_bar:
            self._notebook_bar.update(state.global_step)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: Any,
    ) -> None:
        if "loss" in logs:
            status = "".join(f"{name} {logs[name]:.4f}  " for name in self._progress_metrics if name in logs)
            status += f"{logs['tokens_per_second']:,.0f} tokens/s"
            self._bar.update(self._task, description=status)
            if self._notebook_bar:
                self._notebook_bar.update(state.global_step, force_update=True, comment=html.escape(status))
            elif self._bar.disable:
                say(f"step {state.global_step}/{state.max_steps}  {status}  {self._time_left(state)} left")
        elif "train_loss" not in logs:
            line = f"step {state.global_step}/{state.max_steps}  {in_one_line(logs)}"
            self._bar.console.print(printable(line), soft_wrap=True)

    def _time_left(self, state: TrainerState) -> timedelta:
        pace = (time.monotonic() - self._began) / max(state.global_step - self._first_step, 1)
        return timedelta(seconds=round(pace * (state.max_steps - state.global_step)))
