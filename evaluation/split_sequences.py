"""Measures a process's activation memory with --sequence_parallel_size, beside that of one process.

    python evaluation/split_sequences.py

A step's activation memory is its peak, less what the process held as the step began. On CPUs it needs Linux.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import TrainerCallback

import llmtune
from harness import synthetic
from harness.commands import curve, print_table, write_records
from harness.shapes import SIZES

# These are Llama 3.1 8B's proportions, with half as many key heads as four processes.
SHAPE = SIZES["full"].models["large"] | {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
WORKLOADS = {
    "sft": {"activation_checkpointing": False},
    "sft, checkpointing": {"activation_checkpointing": True},
    "dpo, checkpointing": {"stage": "dpo", "activation_checkpointing": True},
}
PAIR_COMPLETION = 64


class StepMemory(TrainerCallback):
    """Keeps the bytes of the last step. The first also allocates the optimizer's state."""

    def on_step_begin(self, args, *_, **__) -> None:
        if args.device.type == "cpu":
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        else:
            torch.accelerator.reset_peak_memory_stats()
        self.before = peak_bytes(args.device)

    def on_step_end(self, args, *_, **__) -> None:
        self.bytes = peak_bytes(args.device) - self.before


def peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def write_data(folder: Path, tokens: int) -> None:
    """Half of a chat is its completion. A pair shares a long prompt."""
    rng = random.Random(0)

    def turn(role: str, length: int) -> list[dict]:
        words = (f"w{rng.randrange(len(synthetic.SPECIAL), SHAPE['vocab_size'])}" for _ in range(length - 2))
        return [{"role": role, "content": " ".join(words)}]

    chat = {"prompt": turn("user", tokens // 2), "completion": turn("assistant", tokens // 2)}
    sides = {side: turn("assistant", PAIR_COMPLETION) for side in ("chosen", "rejected")}
    write_records(folder / "sft.jsonl", [chat])
    write_records(folder / "dpo.jsonl", [{"prompt": turn("user", tokens - 2 * PAIR_COMPLETION), **sides}])


def train(folder: Path, tokens: int) -> None:
    size, memory = int(os.environ["WORLD_SIZE"]), StepMemory()
    for name, flags in WORKLOADS.items():
        llmtune.train(
            model=folder / "model",
            dataset=folder / f"{flags.get('stage', 'sft')}.jsonl",
            output_dir=folder / f"{name} {size}",
            cache_dir=folder,
            cutoff_len=tokens,
            max_steps=2,
            logging_steps=1,
            bf16=torch.cuda.is_available(),
            sequence_parallel_size=size,
            callbacks=[memory],
            **flags,
        )
        (folder / f"{name} {size}.rank{os.environ['RANK']}").write_text(json.dumps(memory.bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options, table = parser.parse_args(), {}
    if options.folder:
        train(options.folder, options.tokens)
        return

    with tempfile.TemporaryDirectory() as scratch:
        folder, sizes = Path(scratch), (1, options.processes)
        synthetic.save_model(folder / "model", SHAPE)
        write_data(folder, options.tokens)
        # glibc then gives every freed tensor back, so resident memory follows the live ones.
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
        for size in sizes:
            torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={size}", "--rdzv-backend=c10d"]
            loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            script = [__file__, f"--folder={folder}", f"--tokens={options.tokens}"]
            command = [sys.executable, *torchrun, *loopback, *script]
            subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        for name in WORKLOADS:
            alone, split = (
                max(json.loads(file.read_text()) for file in folder.glob(f"{name} {size}.rank*"))
                for size in sizes
            )
            norms = [curve(folder / f"{name} {size}", "grad_norm")[1] for size in sizes]
            table[name] = {
                "one process, MB": alone / 1e6,
                f"largest of {options.processes}, MB": split / 1e6,
                "ratio": split / alone,
                "gradient norm's error": abs(norms[1] / norms[0] - 1),
            }
    print_table(table, digits=4)


if __name__ == "__main__":
    main()
