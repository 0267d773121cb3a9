"""Starts real processes that talk over loopback, and stops them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "--"),
]


def as_flags(settings):
    return [f"--{name}={'null' if value is None else value}" for name, value in settings.items()]


def start(*words, checkout=None, prefix=(), **options):
    """Starts Python, which imports llmtune and the worker from another `checkout` if one is given."""
    first = [checkout / "src", checkout / "tests"] if checkout else [Path(__file__).parent]
    paths = [*map(str, first), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, sys.executable, *map(str, words)]
    return subprocess.Popen(command, env=os.environ | environment, **pipes | options)


def finish(process, seconds=300):
    try:
        output = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            member.kill()
        raise AssertionError("It hangs:\n" + "".join(process.communicate())) from None
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def run_jobs(jobs, folder, ranks=2, launched=False, checkout=None):
    """Runs `worker.py` on these settings, since a launch costs far more than a tiny run."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    torchrun = [word.replace("per_node=2", f"per_node={ranks}") for word in TORCHRUN]
    launcher = torchrun if ranks > 1 or launched else ["-m"]
    return finish(
        start(*launcher, "worker", folder / "jobs.json", checkout=checkout), seconds=120 + 30 * len(jobs)
    )


def seen_by_worker(job, rank=0):
    return json.loads(Path(f"{job['output_dir']}.rank{rank}.json").read_text())
