"""Holds the memory that `llmtune check` estimates against the peak of the whole training command.

    python evaluation/memory_estimate.py DATA_FOLDER

DATA_FOLDER/bench has sft32.json and pair16.json, the first rows of alpaca_en_demo.json (written by GPT-4;
CC BY-NC 4.0) and dpo_en_demo.json (Apache-2.0) from hiyouga/LLaMA-Factory on GitHub. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import print_table

SHARED = (
    "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --num_train_epochs 1 --use_cpu --bf16 false"
)
RUNS = {
    "sft": "--dataset {bench}/sft32.json",
    "sft, full": "--dataset {bench}/sft32.json --finetuning_type full",
    "sft, checkpointing": "--dataset {bench}/sft32.json --activation_checkpointing",
    "rm": "--stage rm --dataset {bench}/pair16.json --per_device_train_batch_size 4",
    "ppo": "--stage ppo --dataset {bench}/sft32.json --max_samples 16 --reward_model {runs}/rm "
    "--ppo_buffer_size 1 --max_new_tokens 32",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    bench, table, llmtune = parser.parse_args().folder / "bench", {}, [sys.executable, "-m", "llmtune"]
    with tempfile.TemporaryDirectory() as runs:
        for name, flags in RUNS.items():
            words = [word.format(bench=bench, runs=runs) for word in f"{SHARED} {flags}".split()]
            found = json.loads(
                subprocess.check_output([*llmtune, "check", *words, "--json"], stderr=subprocess.DEVNULL)
            )
            training = subprocess.Popen([*llmtune, *words, f"--output_dir={runs}/{name}"])
            _, status, usage = os.wait4(training.pid, 0)
            if status:
                sys.exit(f"The {name} run failed.")
            estimate, peak = found["memory"]["estimate_bytes"] / 1e9, usage.ru_maxrss * 1024 / 1e9
            table[name] = {"estimate, GB": estimate, "peak, GB": peak, "ratio": estimate / peak}
            print(name, table[name], found["memory"]["parts"], file=sys.stderr)
    print_table(table)


if __name__ == "__main__":
    main()
