"""A job is one measurement in a process of its own. It reads JSON from its command line, and writes JSON."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

EVALUATION = Path(__file__).resolve().parents[1]
LORA_RANK = 8
LORA = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": "all-linear"}
REWARD_FUNCTION = f"{EVALUATION / 'harness' / 'reward.py'}:token_sum"


@dataclass(frozen=True)
class Job:
    runner: str
    """The job runs the module `harness.run_RUNNER`."""
    folder: str = ""
    """The workload's folder, where a peer finds `ids.jsonl` in the format of `llmtune check --dump`."""
    flags: dict = field(default_factory=dict)
    """llmtune's flags. A peer's runner translates them."""
    options: dict = field(default_factory=dict)
    """Settings that only this runner has."""
    steps_per_round: int = 1
    """The clock times rounds. A round is one step, or one rollout with its steps."""
    offline: bool = False
    warms_up: bool = False
    """The first rounds are not counted, so the clock may move one-time costs into them."""

    def sequences(self) -> list[dict]:
        """Returns the `input_ids` and `labels` of each sequence. A pair's chosen sequence comes first."""
        return [json.loads(line) for line in Path(self.folder, "ids.jsonl").read_text().splitlines()]

    def training_arguments(self) -> dict:
        """Returns a peer's `TrainingArguments`, for steps of as many examples as llmtune's."""
        batch_size = self.flags["per_device_train_batch_size"] * self.flags.get("num_generations", 1)
        micro_batch_size = self.options.get("per_device_train_batch_size", batch_size)
        shared = ("bf16", "num_train_epochs", "save_strategy", "learning_rate")
        return {
            **{name: self.flags[name] for name in shared},
            "per_device_train_batch_size": micro_batch_size,
            "gradient_accumulation_steps": batch_size // micro_batch_size,
            "output_dir": new_output_dir(),
            "report_to": "none",
            "logging_steps": 1,
            **self.options,
        }


class JobProcess:
    """Starts a job, which imports its libraries and then waits until `finish` is called."""

    def __init__(
        self, job: Job, log: Path, python: Path | str = sys.executable, libraries: Sequence[Path] = ()
    ) -> None:
        self._log, self._scratch = log, tempfile.TemporaryDirectory(prefix="job-")
        self._result = Path(self._scratch.name, "result.json")
        paths = [*libraries, EVALUATION, EVALUATION.parent / "src", os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if job.offline:
            environment["HF_HUB_OFFLINE"] = "1"
        command = [python, "-m", f"harness.run_{job.runner}", json.dumps(asdict(job)), self._result]
        with log.open("a") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
            )

    def finish(self, timeout: float | None = None) -> dict:
        """Returns the job's last result, with the key `failure` if its process failed."""
        try:
            self._process.communicate(b"\n", timeout=timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with self._scratch:
            status = self._process.wait()
            result = json.loads(self._result.read_bytes()) if self._result.exists() else {}
        if status:
            result["failure"] = f"The job ended with status {status}; see {self._log}."
        return result


def receive_job() -> Job:
    """Returns this process's job once its turn has come."""
    job = Job(**json.loads(sys.argv[1]))
    if job.offline:
        socket.socket.connect = socket.getaddrinfo = _refuse_network
    if not sys.stdin.readline():
        sys.exit()
    return job


def new_output_dir() -> str:
    """Returns an empty folder, which is deleted after this process's job."""
    return tempfile.mkdtemp(dir=Path(sys.argv[2]).parent)


def write_result(result: dict) -> None:
    Path(sys.argv[2]).write_text(json.dumps(result))


def _refuse_network(*arguments: object, **_: object) -> None:
    raise RuntimeError(f"This job must not use the network: {arguments}")
