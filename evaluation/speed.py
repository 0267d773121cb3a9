"""Times llmtune beside trl and LLaMA-Factory, on the same published model, ids, labels, type and adapter.

    python evaluation/speed.py DATA [--workloads sft rm ...]

LLaMA-Factory and trl 0.24 get an environment of their own. Every run has its own process, and the contenders
take turns. All of it takes hours on a CPU, so each result is saved in --work_dir as it comes, and the same
command goes on from there. Delete results.jsonl to measure afresh. It needs Linux.
"""

import argparse
import itertools
import re
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from harness.commands import check, print_table, read_records, run_command, train_once, write_records
from harness.environments import factory_python
from harness.flops import linear_flops
from harness.job import REWARD_FUNCTION, Job, JobProcess

TRL, FACTORY, OLD_TRL = "trl", "LLaMA-Factory", "trl 0.24"
RUNNERS = {"llmtune": "llmtune", TRL: "trl", OLD_TRL: "trl", FACTORY: "factory"}
NO_CHECKPOINTING = {TRL: {"gradient_checkpointing": False}, FACTORY: {"disable_gradient_checkpointing": True}}


@dataclass(frozen=True)
class Contender:
    tool: str
    setting: str = "defaults"
    options: dict = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.tool}, {self.setting}"


@dataclass(frozen=True)
class Workload:
    file: str
    batch_size: int
    flags: dict
    peers: list[Contender]


def tuned(tool: str, micro_batch_size: int, **options: object) -> Contender:
    """Runs without activation checkpointing, and in micro-batches so small that little is padding."""
    setting = ", ".join([f"micro-batch {micro_batch_size}", *options])
    options |= {"per_device_train_batch_size": micro_batch_size, **NO_CHECKPOINTING.get(tool, {})}
    return Contender(tool, setting, options)


LLMTUNE = Contender("llmtune")
PEERS = [Contender(TRL), Contender(FACTORY), tuned(TRL, 1), tuned(FACTORY, 1)]
SFT_PEERS = [*PEERS, tuned(TRL, 2, padding_free=True)]
ALPACA, PAIRS = "bench/sft32.json", "bench/pair16.json"
SAMPLING = {"max_new_tokens": 32, "temperature": 1.0}
WORKLOADS = {
    "sft": Workload(ALPACA, 8, {"stage": "sft"}, SFT_PEERS),
    "rm": Workload(PAIRS, 4, {"stage": "rm"}, PEERS),
    "dpo": Workload(PAIRS, 4, {"stage": "dpo"}, [Contender(TRL), tuned(TRL, 1)]),
    "ppo": Workload(
        ALPACA,
        8,
        {"stage": "ppo", "max_samples": 16, "ppo_buffer_size": 1, "ppo_epochs": 2, **SAMPLING},
        [Contender(OLD_TRL), tuned(OLD_TRL, 4, lora_on_critic=True)],
    ),
    "grpo": Workload(
        ALPACA,
        2,
        {
            "stage": "grpo",
            "max_samples": 4,
            "num_generations": 8,
            "reward_function": REWARD_FUNCTION,
            **SAMPLING,
        },
        [Contender(TRL), tuned(TRL, 8)],
    ),
    "shared-prefix": Workload(
        "sft/openai_drone_tools.jsonl", 8, {"stage": "sft", "max_samples": 32, "template": "chatml"}, PEERS
    ),
    "pt": Workload("pretrain/c4_demo.jsonl", 4, {"stage": "pt", "max_samples": 8, "cutoff_len": 512}, PEERS),
    "full": Workload(
        ALPACA,
        8,
        {"stage": "sft", "max_samples": 16, "finetuning_type": "full", "learning_rate": 2e-5},
        SFT_PEERS,
    ),
    "qlora": Workload(
        ALPACA,
        8,
        {"stage": "sft", "max_samples": 16, "quantization_bit": 4},
        [*SFT_PEERS, tuned(TRL, 8, padding_free=True)],
    ),
}


def run_or_exit(job: Job, args: argparse.Namespace) -> dict:
    result = JobProcess(job, args.work_dir / f"{job.runner}.log").finish()
    if "failure" in result:
        sys.exit(result["failure"])
    return result


def prepare(name: str, args: argparse.Namespace, parameters: dict[str, int]) -> tuple[dict, float]:
    """Writes llmtune's ids and labels for the peers. Returns the workload's flags and its operations."""
    workload, folder = WORKLOADS[name], args.work_dir / name
    folder.mkdir(exist_ok=True)
    shared = {
        "model_name_or_path": str(args.work_dir / "model"),
        "bf16": args.bf16,
        "num_train_epochs": 1,
        "save_strategy": "no",
    }
    flags = shared | {
        "dataset": str(args.data.resolve() / workload.file),
        "per_device_train_batch_size": workload.batch_size,
        "learning_rate": 2e-4,
        **workload.flags,
    }
    if "max_new_tokens" in flags:
        flags["max_new_tokens"] = args.max_new_tokens
    if flags["stage"] == "ppo":
        reward_model = train_once(
            folder / "rm", **shared, stage="rm", dataset=args.data / PAIRS, max_samples=1
        )
        flags["reward_model"] = str(reward_model)
        export = {"export_dir": folder / "classifier", "export_dtype": "bfloat16" if args.bf16 else "float32"}
        run_command("export", model_name_or_path=reward_model, overwrite_export_dir=True, **export)
    counts = check(**flags, micro_batch_tokens=10**6, dump=folder / "ids.jsonl")
    tokens, targets = counts["tokens"], counts["trained_tokens"]
    if "max_new_tokens" in flags:  # every completion is counted at its full length
        completions = flags.get("num_generations", 1)
        targets = counts["examples"] * completions * flags["max_new_tokens"]
        tokens = tokens * completions + targets
    return flags, linear_flops(flags, parameters, tokens * (1 - counts["share_saved_by_sharing"]), targets)


def time_contender(name: str, contender: Contender, flags: dict, args: argparse.Namespace) -> dict:
    """Returns no figures if the run fails. A peer may run out of memory, or lack the method here."""
    folder, options, python = args.work_dir / name, contender.options, sys.executable
    if contender == LLMTUNE:
        flags = flags | {"overwrite_cache": True}
    elif flags["stage"] == "ppo":
        options = options | {"reward_model": str(folder / "classifier")}
    if contender.tool in (FACTORY, OLD_TRL):
        python = factory_python(args.work_dir / "environments")
    job, launched = Job(RUNNERS[contender.tool], str(folder), flags, options), time.time()
    result = JobProcess(job, folder / f"{contender.name}.log", python).finish()
    if "failure" in result:
        print(result["failure"], file=sys.stderr)
        return {}
    return {
        "training, s": sum(result["round_seconds"]),
        "whole command, s": time.time() - launched,
        "to the first step, s": result["began"] - launched,
        "peak GB": result["peak_bytes"] / 1e9,
        "last loss": result["losses"][-1],
    }


def print_medians(name: str, runs: list[dict], product_rate: float) -> None:
    by_contender = defaultdict(list)
    for run in runs:
        if run["figures"]:
            share = run["flops"] / run["figures"]["training, s"] / product_rate
            by_contender[run["contender"]].append(run["figures"] | {"share of peak rate": share})
    medians = {
        contender: {"runs": len(rows)} | {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        for contender, rows in by_contender.items()
    }
    print(f"\n## {name}")
    if medians:
        print_table(medians, digits=5)
    if failed := {run["contender"] for run in runs if not run["figures"]}:
        print(f"\nThese failed: {'; '.join(sorted(failed))}.")
    if (ours := medians.pop(LLMTUNE.name, None)) and medians:
        fastest = min(medians, key=lambda contender: medians[contender]["training, s"])
        speed = medians[fastest]["training, s"] / ours["training, s"]
        memory = ours["peak GB"] / min(peer["peak GB"] for peer in medians.values())
        print(f"\nllmtune is {speed:.2f} times as fast as {fastest}, in {memory:.2f} of the least memory.")


def time_training(args: argparse.Namespace) -> None:
    published = {"model_name_or_path": args.model, "bf16": args.bf16}
    parameters = run_or_exit(Job("download", str(args.work_dir / "model"), published), args)
    results_file = args.work_dir / "results.jsonl"
    runs = read_records(results_file) if results_file.exists() else []
    for name in args.workloads:
        flags, flops = prepare(name, args, parameters)
        for repeat, contender in itertools.product(range(args.repeats), [LLMTUNE, *WORKLOADS[name].peers]):
            key = {"workload": name, "contender": contender.name, "repeat": repeat}
            if re.search(args.only, contender.name) and not any(key.items() <= run.items() for run in runs):
                print(f"{name}: {contender.name}", file=sys.stderr)
                runs.append(key | {"flops": flops, "figures": time_contender(name, contender, flags, args)})
                write_records(results_file, runs)
    product_rate = run_or_exit(Job("machine", flags=published), args)["product_rate"]
    print(f"The machine's peak rate is {product_rate / 1e9:.0f} GFLOP/s.")
    for name in args.workloads:
        print_medians(name, [run for run in runs if run["workload"] == name], product_rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that evaluation/README.md describes")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["sft", "rm", "dpo"])
    parser.add_argument("--only", default="", help="a regular expression for the contenders' names")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max_new_tokens", type=int, default=SAMPLING["max_new_tokens"])
    parser.add_argument("--decoding", action="store_true", help="instead, time sampling beside transformers")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        help="or hybrid, a Qwen3.5 with random weights",
    )
    parser.add_argument("--fp32", action="store_false", dest="bf16", help="instead of bf16")
    parser.add_argument("--work_dir", type=Path, help="default: one under build/ for these settings")
    args = parser.parse_args()
    dtype = "bf16" if args.bf16 else "fp32"
    default = Path("build", f"speed-{Path(args.model).name}-{dtype}-{args.max_new_tokens}")
    args.work_dir = (args.work_dir or default).resolve()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    if args.decoding:
        flags = {"model_name_or_path": args.model, "bf16": args.bf16, "dataset": str(args.data / ALPACA)}
        print_table(run_or_exit(Job("decoding", flags=flags), args))
    else:
        time_training(args)


if __name__ == "__main__":
    main()
