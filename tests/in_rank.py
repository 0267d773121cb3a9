"""Runs in a rank that a test has started, and halts it where the test wants a mishap."""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import TrainerCallback

import llmtune
from llmtune.apps.cli import main
from llmtune.distributed import peers
from llmtune.runs.report.html_report import RunReport
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.runs.store.directory import RunDirectory
from llmtune.training.checkpoint import engine_state
from llmtune.training.loss import LossSums
from llmtune.training.trainer import Trainer

# What a node is about to do when it halts.
MOMENTS = {
    "step": (LossSums, "all_reduce"),  # after its backward pass
    "shards": (engine_state, "save"),
    "publish": (Checkpoint, "publish"),
    "commit": (RunDirectory, "commit"),
    "move_in": (RunDirectory, "move_in"),
}


class Crash(TrainerCallback):
    def __init__(self, step):
        self.step, self.trained = step, []

    def on_step_end(self, args, state, control, **_):
        self.trained.append(state.global_step)
        if state.global_step == self.step:
            raise ConnectionAbortedError


def train_each(jobs):
    """Trains each job until the step in its `crash_at`, and notes the steps that it took, or its error."""
    RunReport._render = lambda *_: ""  # drawing it takes a third of a tiny run
    for job in jobs:
        crash, error = Crash(job.pop("crash_at", None)), None
        with patch.object(torch.nn.functional, "linear", torch.nn.functional.linear):  # ZeRO-3 leaves its own
            try:
                llmtune.train(callbacks=[crash], **job)
            except (ConnectionAbortedError, llmtune.UsageError) as raised:
                error = str(raised)
        with Path(f"{job['output_dir']}.rank{os.environ['RANK']}").open("a") as file:
            print(json.dumps(error or crash.trained), file=file)


def run_command(plan):
    """Runs the command. The ranks in `victims` halt at a moment of a step, and say so with a file."""
    RunReport._render = lambda *_: ""
    if not plan.get("real_limits"):
        peers._SECONDS_BETWEEN_PROBES, peers._PROBES, peers._SECONDS_TO_END = 1, 2, 2
        main._SECONDS_FOR_FIRST_PROCESS = 0
    if int(os.environ["RANK"]) in plan.get("victims", ()):
        _halt_at(plan["moment"], plan["step"], Path(plan["halted"]), plan.get("error"))
    sys.argv[1:] = plan["words"]
    main.run()


def _halt_at(moment, step, halted, error):
    (owner, name), train_step, steps = MOMENTS[moment], Trainer.train_step, [0]
    proceed = getattr(owner, name)

    def counting(trainer, batch):
        steps.append(trainer.state.global_step + 1)
        return train_step(trainer, batch)

    def halting(*arguments):
        if steps[-1] != step:
            return proceed(*arguments)
        if moment == "shards":  # so that the files are there, but cut short
            for file in proceed(*arguments):
                os.truncate(arguments[1] / file, 100)
        halted.touch()
        if error:
            raise ZeroDivisionError(error)
        return time.sleep(600)

    Trainer.train_step = counting
    setattr(owner, name, halting)


if __name__ == "__main__":
    run_command(json.loads(sys.argv[1]))
