"""Proves llmtune's CUDA path on one GPU with no network, and times it beside trl.

    python evaluation/gpu_report.py [PART ...] [--size tiny]

The models have random weights in the shapes of Llama 3.1 8B and Qwen3 0.6B, and the tokenizer and records are
made here. Each part writes PART.json and PART.log to --out as it goes, and a failure does not stop the other
parts. The exit status is 1 if anything failed or a fast path fell back. A missed target is only reported.

--size tiny rehearses every part on a CPU in a few minutes. Its figures mean nothing.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.job import LORA_RANK, REWARD_FUNCTION, Job, JobProcess
from harness.shapes import SIZES

SECONDS_A_JOB = 420


@dataclass(frozen=True)
class Workload:
    """Lengths and batch sizes are those of the full size. The first rounds warm up, and are not timed."""

    model: str
    batch_size: int
    flags: dict
    """Whatever decides llmtune's speed and memory is left at the default."""
    peers: list[dict]
    """trl's settings, of which the fastest is compared."""
    targets: dict[str, float] = field(default_factory=dict)
    warm_rounds: int = 2
    timed_rounds: int = 5
    length: int | None = None
    """The length of every record, instead of a chat's."""
    memory_cap: float | None = None


def micro_batches(*sizes: int, **options: object) -> list[dict]:
    return [{"per_device_train_batch_size": size, **options} for size in sizes]


IN_ORDER = {"train_sampling_strategy": "sequential"}
QLORA = {"stage": "sft", "quantization_bit": 4}
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"use_cuda_graph": True},
}
WORKLOADS = {
    "sft": Workload(
        model="large",
        batch_size=32,
        flags={"stage": "sft"},
        peers=micro_batches(4, 8, 16, padding_free=True, **IN_ORDER),
        targets={"speed": 1.3, "memory": 0.8, "rate": 0.55},
    ),
    "qlora": Workload(
        model="large", batch_size=32, flags=QLORA, peers=micro_batches(8, 16, padding_free=True, **IN_ORDER)
    ),
    "qlora-8gb": Workload(
        model="large",
        batch_size=4,
        flags=QLORA,
        peers=[],
        targets={"bytes": 8e9},
        warm_rounds=1,
        timed_rounds=2,
        length=2048,
        memory_cap=8e9,
    ),
    "dpo": Workload(
        model="large",
        batch_size=16,
        flags={"stage": "dpo"},
        peers=micro_batches(1, 2, 4, **IN_ORDER),
        targets={"speed": 1.8},
    ),
    "grpo": Workload(
        model="small",
        batch_size=8,
        flags={
            "stage": "grpo",
            "max_new_tokens": 128,
            "num_generations": 8,
            "reward_function": REWARD_FUNCTION,
        },
        peers=[
            *micro_batches(32, shuffle_dataset=False),
            *micro_batches(32, shuffle_dataset=False, **CONTINUOUS_BATCHING),
        ],
        targets={"speed": 2.0},
        warm_rounds=1,
        timed_rounds=3,
    ),
    "ppo": Workload(
        model="small",
        batch_size=64,
        # trl has no critic that shares the policy's pass.
        flags={
            "stage": "ppo",
            "max_new_tokens": 128,
            "ppo_buffer_size": 1,
            "ppo_epochs": 2,
            "critic": "separate",
        },
        peers=micro_batches(16, lora_on_critic=True),
        warm_rounds=1,
        timed_rounds=3,
    ),
}
DEFAULT_PARTS = ["correctness", *WORKLOADS, "decoding"]
# trl pads here, because its flattened batches need fla and causal_conv1d to keep the states apart.
WORKLOADS["hybrid-sft"] = replace(
    WORKLOADS["sft"], model="hybrid", peers=micro_batches(8, 16, **IN_ORDER), targets={"speed": 1.25}
)
WORKLOADS["hybrid-grpo"] = replace(WORKLOADS["grpo"], model="hybrid", peers=WORKLOADS["grpo"].peers[:1])
PARTS = [*DEFAULT_PARTS, "hybrid-sft", "hybrid-grpo"]


def llmtune_flags(part: str, args: argparse.Namespace, machine: dict) -> dict:
    workload, size = WORKLOADS[part], SIZES[args.size]
    batch_size = size.scaled(workload.batch_size)
    flags = {
        "model_name_or_path": str(args.work_dir / workload.model),
        "dataset": str(args.work_dir / part / "records.jsonl"),
        "cache_dir": str(args.work_dir / "cache"),
        "per_device_train_batch_size": batch_size,
        "lora_rank": LORA_RANK,
        "learning_rate": 1e-5,
        "num_train_epochs": 1,
        "bf16": machine["has_gpu"],
        "save_strategy": "no",
        **IN_ORDER,
        **workload.flags,
    }
    if "max_new_tokens" in flags:
        flags["max_new_tokens"] = size.scaled(flags["max_new_tokens"])
        flags["generation_batch_size"] = batch_size * flags.get("num_generations", 1)  # all at once, as trl
    if flags["stage"] == "ppo":
        flags["reward_model"] = str(args.work_dir / f"{workload.model}-classifier")
    return flags


def trl_options(peer: dict, flags: dict, args: argparse.Namespace, machine: dict) -> dict:
    """Gives trl flash attention and Liger, and no checkpointing."""
    attention = "sdpa" if "max_new_tokens" in flags else "varlen"  # generation pads on the left
    options = peer | {
        "per_device_train_batch_size": SIZES[args.size].scaled(peer["per_device_train_batch_size"]),
        "gradient_checkpointing": False,
        "use_liger_kernel": machine["has_gpu"],
        "model_init_kwargs": {
            "attn_implementation": "flash_attention_2" if machine["has_flash_attn"] else attention,
            "device_map": {"": "cuda" if machine["has_gpu"] else "cpu"},
            "use_kernels": False,
        },
    }
    if "reward_model" in flags:
        options["reward_model"] = flags["reward_model"]
    if "use_transformers_continuous_batching" in peer and not machine["has_gpu"]:
        # Its cache would take half of the machine's memory, and a CPU has no graphs.
        options["transformers_continuous_batching_config"] = {"num_blocks": 64, "max_batch_tokens": 256}
    return options


def jobs_of(part: str, args: argparse.Namespace, machine: dict) -> list[Job]:
    def job(runner: str, flags: dict, options: dict, steps_per_round: int = 1) -> Job:
        folder = str(args.work_dir / part)
        return Job(runner, folder, flags, options, steps_per_round, offline=True, warms_up=True)

    if part not in WORKLOADS:
        flags = {"model_name_or_path": str(args.work_dir / "small"), "bf16": machine["has_gpu"]}
        return [job(part, flags, {"size": args.size})]
    workload, flags = WORKLOADS[part], llmtune_flags(part, args, machine)
    steps_per_round, profiled_round = flags.get("ppo_epochs", 1), workload.warm_rounds + workload.timed_rounds
    data = {"size": args.size, "model": workload.model, "length": workload.length}
    measuring = {
        "watched_step": workload.warm_rounds * steps_per_round,
        "profiled_round": profiled_round,
        "memory_cap": workload.memory_cap,
    }
    peers = [] if args.alone else workload.peers
    return [
        job("synthetic", flags, data | {"rounds": profiled_round + 1}),
        job("llmtune", flags | args.flags, measuring, steps_per_round),
        # trl's PPO counts a whole rollout as one step.
        *(job("trl", flags, trl_options(peer, flags, args, machine)) for peer in peers),
    ]


def run_in_turn(jobs: list[tuple[str, Job]], args: argparse.Namespace) -> Iterator[tuple[str, Job, dict]]:
    """Each job has the GPU to itself. The next one has started, but only imports and waits."""

    def start(part: str, job: Job) -> JobProcess:
        libraries = [args.ppo_peer.resolve()] if (part, job.runner) == ("ppo", "trl") else []
        return JobProcess(job, args.out / f"{part}.log", libraries=libraries)

    processes = (start(part, job) for part, job in jobs)
    next_process = next(processes)
    for part, job in jobs:
        process, next_process = next_process, next(processes, None)
        yield part, job, process.finish(SECONDS_A_JOB)


def with_rates(result: dict, workload: Workload, rounds: list[dict]) -> dict:
    """Adds the medians over the timed rounds, since Triton may compile a kernel for a new length in any."""
    if "failure" in result:
        return result
    timed = range(workload.warm_rounds, workload.warm_rounds + workload.timed_rounds)
    rates = {
        f"{unit}_per_second": statistics.median(
            rounds[index][unit] / result["round_seconds"][index] for index in timed
        )
        for unit in ("tokens", "flops")
    }
    measurements = {name: value for name, value in result.items() if name != "began"}
    return rates | {"first_loss": next(iter(result["losses"]), None)} | measurements


def add_speed(report: dict, workload: Workload, job: Job, result: dict, product_rate: float) -> None:
    """Adds one contender's result, and then what follows from all of them so far."""
    result = with_rates(result, workload, report["rounds"])
    if job.runner == "llmtune":
        report |= {"llmtune": result, "trl": []}
    else:
        report["trl"].append({"settings": job.options} | result)
    ours, figures = report["llmtune"], {}
    peers = [peer for peer in report["trl"] if "failure" not in peer]
    if "peak_reserved_bytes" in ours:
        figures["bytes"] = ours["peak_reserved_bytes"]
    if "failure" not in ours:
        shortest, longest = ours["calculated_round_seconds"]
        measured = statistics.median(ours["round_seconds"][workload.warm_rounds :][: workload.timed_rounds])
        figures["estimate_to_peak"] = ours["estimated_bytes"] / figures.get("bytes", ours["peak_bytes"])
        figures["shortest_time_to_measured"] = shortest / measured
        figures["longest_time_to_measured"] = longest / measured
        figures["rate"] = ours["flops_per_second"] / product_rate
        if fastest := max(peers, key=lambda peer: peer["tokens_per_second"], default=None):
            figures["speed"] = ours["tokens_per_second"] / fastest["tokens_per_second"]
            figures["memory"] = ours["peak_bytes"] / fastest["peak_bytes"]
    report["figures"] = figures
    report["targets"] = {
        name: {"target": target, "is_met": (figures[name] >= target) == (name in ("speed", "rate"))}
        for name, target in workload.targets.items()
        if name in figures
    }


def faults_in(report: object) -> list[str]:
    """Collects every failure and fault in a report, however deep."""
    if isinstance(report, list):
        return [fault for entry in report for fault in faults_in(entry)]
    if not isinstance(report, dict):
        return []
    faults = [*report.get("faults", []), *filter(None, [report.get("failure")])]
    return faults + faults_in(list(report.values()))


def describe(name: str, result: dict) -> str:
    figures = (f"{key} {value:.4g}" for key, value in result.items() if type(value) in (int, float))
    return f"{name}: {', '.join([*figures, *filter(None, [result.get('skipped')])])}"


def print_report(part: str, report: dict) -> None:
    print(f"{part}: {'FAILED' if faults_in(report) else 'passed'}")
    for name, result in report.items():
        if isinstance(result, dict) and name != "targets":
            print(f"  {describe(name, result)}")
    for peer in report.get("trl", []):
        name = f"trl, micro-batch {peer['settings']['per_device_train_batch_size']}"
        if "use_transformers_continuous_batching" in peer["settings"]:
            name += ", continuous batching"
        print(f"  {describe(name, peer)}")
    for name, target in report.get("targets", {}).items():
        print(f"  target for {name}, {target['target']:g}: {'met' if target['is_met'] else 'MISSED'}")
    for fault in faults_in(report):
        print(f"  ! {fault}")
    sys.stdout.flush()


def measure_machine(args: argparse.Namespace) -> dict:
    log = args.out / "machine.log"
    machine = JobProcess(Job("machine", offline=True), log).finish(SECONDS_A_JOB)
    if "failure" in machine:
        sys.exit(log.read_text())
    if args.size == "full" and not machine["has_gpu"]:
        sys.exit("There is no CUDA GPU here. --size tiny rehearses the report on a CPU.")
    (args.out / "machine.json").write_text(json.dumps(machine, indent=1))
    print(describe(machine["device"], machine), flush=True)
    return machine


def run_parts(args: argparse.Namespace) -> dict[str, dict]:
    machine = measure_machine(args)
    jobs = {part: jobs_of(part, args, machine) for part in args.parts}
    reports = {part: {} for part in args.parts}
    queue = [(part, job) for part in jobs for job in jobs[part]]
    for part, job, result in run_in_turn(queue, args):
        report = reports[part]
        if job.runner not in ("llmtune", "trl"):
            report |= result
        elif "failure" not in report:  # the workload's inputs were made
            add_speed(report, WORKLOADS[part], job, result, machine["product_rate"])
        (args.out / f"{part}.json").write_text(json.dumps(report, indent=1))
        if job is jobs[part][-1]:
            print_report(part, report)
    return reports


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS, help=f"default: {' '.join(DEFAULT_PARTS)}")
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
    args.out.mkdir(parents=True, exist_ok=True)
    for part in ("machine", *args.parts):
        (args.out / f"{part}.log").write_text("")
    with tempfile.TemporaryDirectory(prefix="gpu-report-") as temporary:
        args.work_dir = (args.work_dir or Path(temporary)).resolve()
        return int(bool(faults_in(list(run_parts(args).values()))))


if __name__ == "__main__":
    sys.exit(main())
