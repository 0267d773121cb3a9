"""Runs `llmtune sweep`: it checks the settings, runs the trials and names the winner."""

import os
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from llmtune.commands.sweep.process import calling
from llmtune.commands.sweep.results import SweepRecord, as_table, read_sweep, verdict
from llmtune.commands.sweep.space import Space, with_values
from llmtune.commands.sweep.trials import Scheduler, Setup, SweepRequest
from llmtune.core import console
from llmtune.core.config.aliases import current_name
from llmtune.core.config.types import Location
from llmtune.core.config.values import convert
from llmtune.core.config.yaml_files import is_run
from llmtune.core.file_names import RESULTS, SWEEP
from llmtune.core.text import counted
from llmtune.errors import UsageError
from llmtune.result import SweepResult
from llmtune.runs import devices
from llmtune.runs.store import lock

_TRIALS_IN_RANGES = 12
_NEVER_VARIED = ("output_dir", "overwrite_output_dir", "overwrite_cache", "hub_token")


def run(train: Callable[..., object], settings: Mapping[str, Any]) -> SweepResult:
    settings = {str(name).replace("-", "_"): value for name, value in settings.items()}
    space = Space.parse(settings.pop("vary", None))
    count = convert("num_trials", settings.pop("num_trials", None), PositiveInt | None)
    count = min(count or space.size, space.size) if space.size else count or _TRIALS_IN_RANGES
    prunes = convert("prune", settings.pop("prune", None), bool | None) is not False
    if name := next((name for name in space.axes if current_name(name) in _NEVER_VARIED), None):
        raise UsageError(f"--vary cannot take {name}, which changes no result.")
    if "LOCAL_RANK" in os.environ:
        raise UsageError("A sweep starts its own processes. Give --num_processes, and no launcher.")
    if not (output_dir := settings.pop("output_dir", None)):
        raise UsageError("--output_dir is required.")
    folder = Path(convert("output_dir", output_dir, Location))

    with lock.holding(folder):
        request = SweepRequest(folder, space, count, prunes, _earlier_record(folder, space))
        emptiest_first = [gpu.name for gpu in devices.gpus()]
        variables = os.environ | (devices.environment(emptiest_first) if emptiest_first else {})
        with calling(partial(_plan, request), settings, env=variables) as planning:
            setup = planning.result()
        best = "highest" if setup.record.greater_is_better else "lowest"
        console.say(
            f"The sweep has {counted(count, 'trial')}, and the {best} {setup.record.metric} wins. "
            f"Their output goes to {shlex.quote(str(folder / 'trial-N.log'))}"
        )
        Scheduler(request, setup, train, with_values(settings, setup.shared)).run()
        sweep = read_sweep(folder)

    console.say(f"\n{as_table(sweep)}\n")
    if not sweep.winner:
        errors = [f"{trial.path.name}: {trial.error}" for trial in sweep.trials if trial.error]
        raise UsageError("\n".join([f"No trial has finished with a finite {sweep.metric}.", *errors[:1]]))
    console.say(verdict(sweep), "bold")
    if failed := [trial for trial in sweep.trials if trial.error and trial.values in space]:
        console.say(f"The same command runs the {counted(len(failed), 'failed trial')} again.")
    return sweep


def _plan(request: SweepRequest, /, **settings: Any) -> Setup:
    """Runs in a process of its own, so that this one holds neither torch nor any of a GPU's memory."""
    from llmtune.commands.sweep.planning import plan_sweep

    return plan_sweep(request, settings)


def _earlier_record(folder: Path, space: Space) -> SweepRecord | None:
    if not (folder / SWEEP).exists():
        if is_run(folder) or any(folder.glob("trial-[0-9]*")):
            raise UsageError(f"{folder} is no sweep, and holds a run already. Choose another --output_dir.")
        return None
    if not any(any(folder.glob(f"trial-*/{saved}")) for saved in (RESULTS, "checkpoint-*")):
        return None  # no work would be lost, and the settings that made every trial fail must be mendable
    record = SweepRecord.read(folder)
    if record.baseline.keys() != space.axes.keys():
        raise UsageError(
            f"The sweep in {folder} varies {', '.join(record.baseline)}. To vary other settings, choose "
            "another --output_dir."
        )
    return record
