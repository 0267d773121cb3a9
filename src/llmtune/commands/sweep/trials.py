"""Starts a sweep's trials as devices become free, and notes how each one ends."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from llmtune.callbacks import Callback
from llmtune.commands.runs import status_of
from llmtune.commands.sweep.process import Call, calling
from llmtune.commands.sweep.pruning import Pruning
from llmtune.commands.sweep.results import SweepRecord, TrialRecord, as_flags
from llmtune.commands.sweep.space import Space, Values, with_values
from llmtune.core import atomic, console, processes
from llmtune.core.text import counted
from llmtune.errors import ProcessLost, Stopped, UsageError
from llmtune.runs import devices

_TICK = 0.2  # seconds
_TICKS_BETWEEN_CLAIMS = 10  # nvidia-smi is slow


@dataclass(frozen=True)
class SweepRequest:
    folder: Path
    space: Space
    count: int  # of the trials
    prunes: bool
    earlier: SweepRecord | None  # of the sweep that the folder holds


@dataclass(frozen=True)
class Setup:
    """Holds what planning has found out."""

    shared: Values  # the settings that each trial gets besides the user's
    record: SweepRecord
    gpus: int  # of each trial, or 0 on the CPU
    runs_alone: bool


class _Running(NamedTuple):
    call: Call
    resources: ExitStack  # its process, its log and the locks of its devices


class Scheduler:
    """Trials wait in the same queue for devices as other sweeps and the web app's jobs."""

    def __init__(
        self, request: SweepRequest, setup: Setup, train: Callable[..., object], settings: Values
    ) -> None:
        self._folder, self._space, self._request = request.folder, request.space, request
        self._setup, self._record = setup, setup.record
        self._train, self._settings = train, settings
        # By index. Those whose values are no longer asked for are left as they are.
        trials = enumerate(self._record.read_trials(self._folder))
        self._trials = {index: trial for index, trial in trials if trial.values in self._space}
        ended = ("finished", "pruned") if request.prunes else ("finished",)
        self._unfinished = [index for index, trial in self._trials.items() if trial.status not in ended]
        self._running: dict[int, _Running] = {}
        self._signal = 0

    def run(self) -> None:
        with ExitStack() as stack, processes.handling_signals(self._on_signal):
            while (self._unfinished or len(self._trials) < self._request.count) and not self._signal:
                resources = stack.enter_context(ExitStack())
                claimed = self._wait_for_devices(resources)
                if claimed and (index := self._next()) is not None:
                    self._start(index, claimed, resources)
                else:
                    resources.close()
                    break
            while self._running:
                self._wait()
        if self._signal:
            console.say("The sweep has stopped. Run the same command again to continue.", "bold")
            raise Stopped(self._signal).as_exit()

    def _on_signal(self, number: int, _: object) -> None:
        """Has the trials save and stop. A second Ctrl-C stops them at once."""
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        for running in self._running.values():
            running.call.process.terminate()

    def _wait_for_devices(self, locks: ExitStack) -> list[str]:
        """Returns none if a signal comes first."""
        while self._running and self._setup.runs_alone:
            self._wait()
        gpus, has_explained = self._setup.gpus, False
        with closing(devices.Ticket(time.time_ns(), gpus, not gpus, is_cpu_taken=bool)) as ticket:
            while not self._signal:
                if claimed := ticket.claim(locks):
                    return claimed
                if not (self._running or has_explained):
                    wanted = counted(gpus, "free GPU") if gpus else "the CPU"
                    console.say(f"Waiting for {wanted}, while other jobs or programs run.", "dim")
                    has_explained = True
                self._wait()
        return []

    def _next(self) -> int | None:
        """Returns the index of the trial to run, which may be a new one."""
        if self._unfinished:
            return self._unfinished.pop(0)
        trials = list(self._trials.values())
        values = self._space.suggest(trials, self._request.count, self._record.greater_is_better)
        if values is None:
            return None
        self._record.trials.append(TrialRecord(values=values))
        return len(self._record.trials) - 1

    def _start(self, index: int, claimed: list[str], resources: ExitStack) -> None:
        record = self._record
        record.trials[index].error = None
        record.write(self._folder)
        trial = self._trials[index] = replace(record.read_trial(self._folder, index), status="training")
        run = trial.path
        settings = with_values(self._settings, trial.values | {"output_dir": run})
        for name, separator in (("run_name", "-"), ("logging_dir", os.sep)):
            if settings.get(name):  # or trackers would mix the trials up
                settings[name] = f"{settings[name]}{separator}{run.name}"
        callbacks = [Pruning(run, record.metric, record.greater_is_better)] if self._request.prunes else []
        variables = os.environ | (devices.environment(claimed) if self._setup.gpus else {})
        with atomic.saving(self._folder):
            log = resources.enter_context(run.with_suffix(".log").open("ab"))
        train = partial(_train, self._train, callbacks)
        call = resources.enter_context(calling(train, settings, env=variables, stdout=log, stderr=log))
        self._running[index] = _Running(call, resources)
        if self._signal:  # it came before the trial was listed
            call.process.terminate()
        where = f" on GPU {','.join(claimed)}" if self._setup.gpus else ""
        console.say(f"{run.name} {'continues' if trial.step else 'starts'}{where}: {as_flags(trial)}", "dim")

    def _wait(self) -> None:
        """Waits until a trial ends, or for a while."""
        for _ in range(_TICKS_BETWEEN_CLAIMS):
            for index, (call, _) in self._running.items():
                if call.process.poll() is not None:
                    self._end(index)
                    return
            time.sleep(_TICK)

    def _end(self, index: int) -> None:
        call, resources = self._running.pop(index)
        with resources:
            try:
                call.result()
            except (UsageError, ProcessLost) as error:
                self._record.trials[index].error = None if self._signal else str(error)
                self._record.write(self._folder)
        trial = self._trials[index] = self._record.read_trial(self._folder, index)
        score = "" if trial.score is None else f", with {self._record.metric} {trial.score:.4g}"
        outcome = f": {trial.error}" if trial.error else score
        console.say(f"{trial.path.name} {status_of(trial)}{outcome}", "yellow" if trial.error else None)


def _train(train: Callable[..., object], callbacks: Sequence[Callback], /, **settings: Any) -> None:
    """Drops the result, whose model need not be sent back."""
    train(callbacks=callbacks, **settings)
