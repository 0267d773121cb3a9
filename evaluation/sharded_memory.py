"""Measures each process's peak memory under FSDP, from loading the weights to the final save.

    python evaluation/sharded_memory.py dpo qlora freeze

Four CPU processes take one short step on SmolLM2-1.7B-Instruct in bf16, and evaluate. They need Linux and
10 GB. Private memory leaves out mapped model files, which the processes share and the system can drop.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from transformers import TrainerCallback

import llmtune
from harness.commands import print_table

PROCESSES, COLUMNS_AT_ONCE = 4, 64
PAIRS = [{"prompt": f"{number}+1?", "chosen": f"{number + 1}", "rejected": "0"} for number in range(8)]
CHATS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
RUNS = {
    "dpo": {"dataset": PAIRS, "stage": "dpo"},
    "qlora": {"dataset": CHATS, "quantization_bit": 4},
    "freeze": {"dataset": CHATS, "finetuning_type": "freeze", "freeze_trainable_layers": 1},  # saves it all
}


class Peaks(llmtune.Callback):
    """Samples the process's private memory every 2 ms, and keeps each phase's highest."""

    def __init__(self) -> None:
        self.phase, self.bytes = "program", {}
        threading.Thread(target=self._sample, daemon=True).start()

    def on_status(self, status: str) -> None:
        self.phase = {"loading weights": "loading", "training": "training"}.get(status, self.phase)

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            phase, memory = self.phase, process.memory_info()
            self.bytes[phase] = max(self.bytes.get(phase, 0), memory.rss - memory.shared)
            time.sleep(0.002)


class Sizes(TrainerCallback):
    def __init__(self, peaks: Peaks) -> None:
        self.peaks, self.bytes = peaks, {}

    def on_train_begin(self, *_: object, model: torch.nn.Module, **__: object) -> None:
        units = {}
        for name, weight in model.named_parameters():
            unit = name.partition(".layers.")[2].partition(".")[0]
            units[unit] = units.get(unit, 0) + 2 * weight.numel()  # gathered in 16 bits
        share = sum(weight.to_local().nbytes for weight in model.parameters())
        self.bytes = {"share": share, "two units": sum(sorted(units.values())[-2:])}

    def on_train_end(self, *_: object, **__: object) -> None:
        self.peaks.phase = "saving"


def multiply_in_fp32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Most CPUs take 60 times as long in bf16. A few columns at a time need almost no memory."""
    product, wide = left.new_empty(len(left), right.shape[1]), left.float()
    for columns, part in zip(product.split(COLUMNS_AT_ONCE, 1), right.split(COLUMNS_AT_ONCE, 1), strict=True):
        columns.copy_(torch.mm(wide, part.float(), out=wide.new_empty(columns.shape)))
    return product


def train(run: str, model: str, folder: Path) -> None:
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("mm", multiply_in_fp32, "CPU")
    sizes = Sizes(peaks := Peaks())
    llmtune.train(
        model=model,
        template="chatml",
        output_dir=folder / "run",
        fsdp=True,
        use_cpu=True,
        bf16=True,
        max_steps=1,
        per_device_train_batch_size=1,
        val_size=PROCESSES,
        save_strategy="no",
        callbacks=[peaks, sizes],
        **RUNS[run],
    )
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(sizes.bytes | peaks.bytes))


def measure(run: str, model: str) -> dict[str, float]:
    """Returns the highest of the processes' figures, in GB."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={PROCESSES}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # glibc would keep freed tensors of up to 32 MB.
    allocator = {"MALLOC_MMAP_THRESHOLD_": str(2**22), "MALLOC_TRIM_THRESHOLD_": str(2**24)}
    environment = os.environ | allocator | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, "--", __file__, run, f"--model={model}", f"--folder={folder}"]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        ranks = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    return {name: max(rank[name] for rank in ranks) / 1e9 for name in ranks[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        train(args.runs[0], args.model, args.folder)
    else:
        print_table({run: measure(run, args.model) for run in args.runs})


if __name__ == "__main__":
    main()
