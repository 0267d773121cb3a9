"""Holds the memory that `llmtune check` estimates against the peak of the whole training command.

    python evaluation/memory_estimate.py DATA

It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.commands import check, command_line, print_table

SHARED = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "num_train_epochs": 1,
    "use_cpu": True,
    "bf16": False,
}


def commands(bench: Path, runs: Path) -> dict[str, dict]:
    alpaca = {"dataset": bench / "sft32.json"}
    rollouts = {"max_samples": 16, "ppo_buffer_size": 1, "max_new_tokens": 32}
    return {
        "sft": alpaca,
        "sft, full": alpaca | {"finetuning_type": "full"},
        "sft, checkpointing": alpaca | {"activation_checkpointing": True},
        "rm": {"stage": "rm", "dataset": bench / "pair16.json", "per_device_train_batch_size": 4},
        "ppo": alpaca | {"stage": "ppo", "reward_model": runs / "rm", **rollouts},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    bench, table = parser.parse_args().data / "bench", {}
    with tempfile.TemporaryDirectory() as runs:
        for name, flags in commands(bench, Path(runs)).items():
            memory = check(**SHARED, **flags)["memory"]
            training = subprocess.Popen(command_line(**SHARED, **flags, output_dir=Path(runs, name)))
            _, status, usage = os.wait4(training.pid, 0)
            if status:
                sys.exit(f"The {name} run failed.")
            estimate, peak = memory["estimate_bytes"] / 1e9, usage.ru_maxrss * 1024 / 1e9
            table[name] = {"estimate, GB": estimate, "peak, GB": peak, "ratio": estimate / peak}
            print(name, table[name], memory["parts"], file=sys.stderr)
    print_table(table)


if __name__ == "__main__":
    main()
