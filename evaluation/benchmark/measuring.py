"""What the runners share, so that one clock times them all."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import TrainerCallback

RANK = 8
VARIABLES = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(Path(__file__).parents[1])}


def timed(python: Path | str, runner: str, job: dict, log: Path) -> dict | None:
    """Runs a job in a process of its own, and returns its seconds and gigabytes, or None if it fails."""
    with log.open("w") as output:
        began, command = time.time(), [python, "-m", f"benchmark.run_{runner}", json.dumps(job)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=VARIABLES)
        _, status, usage = os.wait4(process.pid, 0)
        whole = time.time() - began
    if status:
        return None
    found = json.loads(Path(job["result"]).read_bytes())
    return {
        "training": found["ended"] - found["began"],
        "first epoch": found["first epoch"] - found["began"],
        "whole": whole,
        "start": found["began"] - began,
        "peak": (found["gpu_bytes"] or usage.ru_maxrss * 1024) / 1e9,
        "loss": found["loss"],
    }


def token_sum(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that costs nothing, and hardly ever ties."""
    return [sum(ids) / 1e5 for ids in completion_ids]


class Job(TrainerCallback):
    """The settings on the command line. As a callback, it writes the result."""

    def __init__(self) -> None:
        vars(self).update(json.loads(sys.argv[1]))
        self.dtype = torch.bfloat16 if self.flags["bf16"] else torch.float32
        self.is_full = self.flags.get("finetuning_type") == "full"
        self.loss = self.first_epoch = None

    def lines(self) -> list[dict]:
        """Those of `llmtune check --dump`."""
        return [json.loads(line) for line in Path(self.ids).read_text().splitlines()]

    def arguments(self, examples: int | None = None) -> dict:
        """A peer's `TrainingArguments`, for steps of as many examples as llmtune's."""
        examples = examples or self.flags["per_device_train_batch_size"]
        size = self.options.get("per_device_train_batch_size", examples)
        same = {
            name: self.flags[name] for name in ("bf16", "num_train_epochs", "save_strategy", "learning_rate")
        }
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": examples // size}
        quiet = {"output_dir": self.output_dir, "report_to": "none", "logging_steps": 1}
        return same | sizes | quiet | {"use_cpu": not torch.cuda.is_available()} | self.options

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.began = now()

    def on_log(self, *_: object, logs: dict, **__: object) -> None:
        self.loss = logs.get("loss", logs.get("loss/policy_avg", self.loss))

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ended = now()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.first_epoch = self.first_epoch or self.ended

    def on_train_end(self, *_: object, **__: object) -> None:
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        result = {"began": self.began, "ended": self.ended, "loss": self.loss, "gpu_bytes": peak}
        Path(self.result).write_text(json.dumps(result | {"first epoch": self.first_epoch or self.ended}))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()
