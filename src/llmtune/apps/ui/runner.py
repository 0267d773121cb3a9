"""Carries out one job in a process of its own: it waits for devices, runs the command and notes its end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from llmtune.apps.ui.jobs import Job, State
from llmtune.apps.ui.workspace import Workspace
from llmtune.runs import devices

_TICK = 0.3  # seconds


def carry_out(job: Job) -> None:
    with ExitStack() as locks:
        locks.enter_context(FileLock(job.file("lock")))
        state = job.state()
        assert state is not None
        if claimed := _wait_for_turn(job, state, locks):
            job.save(state := replace(state, status="running", devices=claimed))
            state = replace(state, exit_status=_run(job, state))
        if claimed and not state.exit_status:
            job.save(replace(state, status="done"))
        else:
            job.save(replace(state, status="stopped" if job.wish() in ("stop", "kill") else "failed"))


def _wait_for_turn(job: Job, state: State, locks: ExitStack) -> list[str]:
    """Returns the job's devices, or none if it was stopped first."""
    settings, workspace = job.settings(), Workspace(Path(state.root))
    is_on_cpu = settings.get("export_device", "cpu") == "cpu" if job.command == "export" else False
    is_on_cpu = is_on_cpu or str(settings.get("use_cpu")).lower() == "true" or not devices.gpus()
    count = len(devices.gpus()) if settings.get("device_map") else state.processes
    # Beside GPUs, a run from a terminal shows in their memory.
    is_cpu_taken = (lambda: False) if devices.gpus() else workspace.has_training_run
    with closing(devices.Ticket(state.submitted, count, is_on_cpu, is_cpu_taken)) as ticket:
        print(flush=True)
        while job.wish() not in ("stop", "kill"):
            if claimed := ticket.claim(locks, at_once=job.wish() == "start"):
                return claimed
            time.sleep(_TICK if is_on_cpu else 5 * _TICK)  # nvidia-smi is slow
    return []


def _run(job: Job, state: State) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the command might inherit an ignored one
    words = job.words(state.processes)
    variables = os.environ | devices.environment(state.devices) | {"PYTHONUNBUFFERED": "1"}
    log, is_stopping = sys.stderr, False
    command = subprocess.Popen(
        [sys.executable, *words], cwd=state.root, env=variables, stdout=log, stderr=log
    )
    while command.poll() is None:
        if (wish := job.wish()) == "kill":
            command.kill()
        elif wish == "stop" and not is_stopping:
            command.terminate()
            # An export ends by an exception, which a library may swallow, and so is asked until it has ended.
            is_stopping = job.command != "export"
        time.sleep(_TICK)
    return command.returncode


if __name__ == "__main__":
    carry_out(Job(Path(sys.argv[1]), sys.argv[2]))  # type: ignore[arg-type]
