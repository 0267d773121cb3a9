"""Proves llmtune's CUDA path on one GPU with no network, and times it beside trl.

    python evaluation/gpu_report.py [PART ...] [--size tiny]

The models have random weights in the shapes of Llama 3.1 8B and Qwen3 0.6B, and the tokenizer and records are
made here. Each part writes PART.json and PART.log to --out as it goes, and a failure does not stop the other
parts. The exit status is 1 if anything failed or a fast path fell back. A missed target is only reported.

--size tiny rehearses every part on a CPU in a few minutes. Its figures mean nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpu.works import SIZES, WORKS

HERE = Path(__file__).resolve().parent
PARTS = ["correctness", *WORKS, "decoding"]
_SECONDS_A_JOB = 420
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class Job:
    part: str
    module: str
    options: dict = field(default_factory=dict)


def jobs_of(part: str, args: argparse.Namespace) -> list[Job]:
    if part not in WORKS:
        return [Job(part, part)]
    peers = [] if args.alone else WORKS[part].peers
    return [Job(part, "run_llmtune", args.flags), *(Job(part, "run_trl", options) for options in peers)]


def run_all(jobs: list[Job], args: argparse.Namespace, folder: Path) -> Iterator[tuple[Job, dict]]:
    """Each job has a process and the GPU to itself. The next one has started, but only imports and waits."""

    def start(number: int) -> subprocess.Popen:
        job, result = jobs[number], folder / f"{number}.json"
        result.unlink(missing_ok=True)
        given = {"size": args.size, "folder": str(folder), "result": str(result), "work": job.part}
        older_trl = [args.ppo_peer] if (job.part, job.module) == ("ppo", "run_trl") else []
        paths = [*older_trl, HERE, HERE.parent / "src", *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = os.environ | _OFFLINE | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        command = [sys.executable, "-m", f"gpu.{job.module}", json.dumps(given | {"options": job.options})]
        with (args.out / f"{job.part}.log").open("a") as log:
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables)

    following = start(0)
    for number, job in enumerate(jobs):
        process, following = following, start(number + 1) if number + 1 < len(jobs) else None
        try:
            process.communicate(b"\n", timeout=_SECONDS_A_JOB)
        except subprocess.TimeoutExpired:
            process.kill()
        status, result = process.wait(), folder / f"{number}.json"
        found = json.loads(result.read_bytes()) if result.exists() else {}
        yield (
            job,
            found | ({"failure": f"It ended with status {status}; see {job.part}.log."} if status else {}),
        )


def add_speed(report: dict, job: Job, found: dict, product_rate: float | None) -> None:
    """Adds one contender's result, and then what follows from all of them so far."""
    if job.module == "run_llmtune":
        report |= {"llmtune": found, "trl": []}
    else:
        report["trl"].append({"settings": job.options} | found)
    ours, peers = report["llmtune"], [each for each in report["trl"] if "failure" not in each]
    figures = {"bytes": ours.get("peak_reserved_bytes")}
    if "failure" not in ours:
        figures["rate"] = product_rate and ours["operations_per_second"] / product_rate
        if best := max(peers, key=lambda each: each["tokens_per_second"], default=None):
            figures["speed"] = ours["tokens_per_second"] / best["tokens_per_second"]
            figures["memory"] = ours["peak_bytes"] / best["peak_bytes"] if "peak_bytes" in ours else None
    report["figures"] = figures = {name: value for name, value in figures.items() if value}
    report["targets"] = {
        name: {"target": target, "is_met": (figures[name] >= target) == (name in ("speed", "rate"))}
        for name, target in WORKS[job.part].targets.items()
        if name in figures
    }


def faults_in(found: object) -> list[str]:
    """Collects every failure and fault in a part's report, however deep."""
    if isinstance(found, list):
        return [fault for each in found for fault in faults_in(each)]
    if not isinstance(found, dict):
        return []
    own = [*found.get("faults", []), *filter(None, [found.get("failure")])]
    return own + faults_in(list(found.values()))


def describe(name: str, found: dict) -> str:
    figures = (f"{key} {value:.4g}" for key, value in found.items() if isinstance(value, int | float))
    return f"  {name}: {', '.join([*figures, *filter(None, [found.get('skipped')])])}"


def show(part: str, report: dict) -> None:
    print(f"{part}: {'FAILED' if faults_in(report) else 'passed'}")
    named = [(name, each) for name, each in report.items() if isinstance(each, dict) and name != "targets"]
    named += [(f"trl with {json.dumps(each['settings'])}", each) for each in report.get("trl", [])]
    print(*(describe(name, each) for name, each in named), sep="\n")
    for name, each in report.get("targets", {}).items():
        print(f"  target for {name}, {each['target']:g}: {'met' if each['is_met'] else 'MISSED'}")
    print(*(f"  ! {fault}\n" for fault in faults_in(report)), sep="", end="", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report"))
    parser.add_argument(
        "--ppo_peer", type=Path, default=Path("build/ppo-peer"), help="holds a trl that has PPO"
    )
    parser.add_argument("--work_dir", type=Path, help="keeps the models, 20 GB; default: a temporary folder")
    parser.add_argument("--alone", action="store_true", help="times llmtune without trl")
    parser.add_argument("--flags", type=json.loads, default={}, help="more flags for llmtune, as JSON")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}. Choose from: {', '.join(PARTS)}")
    parts, args.ppo_peer = ["machine", *(args.parts or PARTS)], args.ppo_peer.resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    for part in parts:
        (args.out / f"{part}.log").write_text("")

    jobs, reports = [job for part in parts for job in jobs_of(part, args)], {part: {} for part in parts}
    with tempfile.TemporaryDirectory(prefix="gpu-report-") as temporary:
        (folder := (args.work_dir or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        for job, found in run_all(jobs, args, folder):
            report = reports[job.part]
            if job.part in WORKS:
                add_speed(report, job, found, reports["machine"].get("product_rate"))
            else:
                report |= found
            (args.out / f"{job.part}.json").write_text(json.dumps(report, indent=1))
            if job.part == "machine":
                if "failure" in found:
                    sys.exit((args.out / "machine.log").read_text())
                print(describe(found["device"], found).strip())
            elif job == jobs_of(job.part, args)[-1]:
                show(job.part, report)
    return int(bool(faults_in(list(reports.values()))))


if __name__ == "__main__":
    sys.exit(main())
