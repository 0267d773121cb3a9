"""Holds the memory that `llmtune check` estimates against the peak of real runs on a CPU.

    python evaluation/memory_estimate.py SCRATCH            # every run, which needs 22 GB of memory
    python evaluation/memory_estimate.py SCRATCH 135M       # those whose names start so

The peak is a process's resident memory from the first step to the last. It needs Linux.
"""

import argparse
import ctypes
import multiprocessing
import random
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from transformers import TrainerCallback

import llmtune
from harness.commands import print_table, write_records
from published_shapes import PUBLISHED

MADV_PAGEOUT = 21
MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "8B": PUBLISHED["llama-8b"],
    "experts": PUBLISHED["qwen3-30b-a3b"] | {"num_hidden_layers": 2},
}
FULL, QLORA, TWO = {"finetuning_type": "full"}, {"quantization_bit": 4}, {"num_processes": 2}
PPO = {"stage": "ppo", "reward_function": "text", "max_new_tokens": 32, "ppo_buffer_size": 1, "ppo_epochs": 1}
RUNS = {
    "135M LoRA": {},
    "135M LoRA, checkpointing": {"activation_checkpointing": True},
    "135M QLoRA": QLORA,
    "135M full": FULL,
    "135M dpo, full": FULL | {"stage": "dpo"},
    "135M ppo": PPO,
    "135M LoRA, 2 processes": TWO,
    "135M full, FSDP on 2": FULL | TWO | {"fsdp": True},
    "1.7B LoRA": {},
    "1.7B QLoRA": QLORA,
    "1.7B dpo": {"stage": "dpo"},
    "1.7B LoRA, FSDP on 2": TWO | {"fsdp": True},
    "experts LoRA": {},
    "8B LoRA": {"per_device_train_batch_size": 1},
    "8B QLoRA": QLORA | {"per_device_train_batch_size": 1},
}


def records(stage: str) -> list[dict]:
    """Every record has about the same length, so that two steps meet the largest micro-batch."""
    rng = random.Random(0)

    def words(count: int) -> str:
        return " ".join(f"w{rng.randrange(10, 100)}" for _ in range(count))

    columns = ("chosen", "rejected") if stage == "dpo" else ("response",)
    return [{"prompt": words(20), **{name: words(40 // len(columns)) for name in columns}} for _ in range(16)]


class PeakMeter(TrainerCallback):
    """Has each process append its peak to a file."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Gives back the pages of the weights' files, so that only those that training reads are counted."""
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/blobs/" in line or line.endswith(".safetensors"):
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_PAGEOUT)
        Path("/proc/self/clear_refs").write_text("5")

    def on_train_end(self, *_: object, **__: object) -> None:
        with self._file.open("a") as file:
            print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0], file=file)


def train(flags: dict, peaks: Path) -> None:
    llmtune.train(callbacks=[PeakMeter(peaks)], **flags)


def measured_peak(flags: dict, peaks: Path) -> int:
    peaks.write_text("")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(train, flags, peaks).result()
    return 1024 * max(map(int, peaks.read_text().split()))


def compare(name: str, scratch: Path) -> dict[str, float]:
    size, flags = (
        name.split()[0],
        {"per_device_train_batch_size": 4, "max_steps": 2, "use_cpu": True} | RUNS[name],
    )
    from at_size import save_random_model  # here, so that a measured process does not import its libraries

    model = MODELS[size] if isinstance(MODELS[size], str) else save_random_model(scratch / size, MODELS[size])
    dataset = write_records(scratch / "records.jsonl", records(flags.get("stage", "sft")))
    flags |= {"model_name_or_path": model, "dataset": dataset, "save_strategy": "no"}
    memory = llmtune.check(**flags).findings["memory"]
    shutil.rmtree(scratch / "run", ignore_errors=True)
    estimate, peak = (
        memory["estimate_bytes"],
        measured_peak(flags | {"output_dir": scratch / "run"}, scratch / "peaks.txt"),
    )
    print(f"{name}: {estimate / peak:.3f} of {peak / 1e9:.2f} GB, {memory['parts']}", file=sys.stderr)
    return {"estimate, GB": estimate / 1e9, "peak, GB": peak / 1e9, "ratio": estimate / peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("runs", nargs="*", default=[""])
    args = parser.parse_args()
    args.scratch.mkdir(parents=True, exist_ok=True)
    print_table({name: compare(name, args.scratch) for name in RUNS if name.startswith(tuple(args.runs))})


if __name__ == "__main__":
    main()
