"""Measures the real peak of one LoRA step on 32,000 tokens, beside trl's, on a narrow model in fp32.

    python evaluation/long_context.py

Each tool also takes a step on 128 tokens, which shows the memory of its program. It needs Linux.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from harness import synthetic
from harness.commands import print_table, write_records
from harness.job import LORA_RANK, Job, JobProcess
from published_shapes import PUBLISHED

NARROW = PUBLISHED["llama-8b"] | {
    "vocab_size": 8192,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SHORT = 128
CONTENDERS = {
    "llmtune": ("llmtune", {"activation_checkpointing": True, "tiled_mlp": True}),
    "trl": ("trl", {"gradient_checkpointing": True}),
}


def step(runner: str, settings: dict, length: int, folder: Path) -> dict:
    ids = random.Random(0).choices(range(len(synthetic.SPECIAL), NARROW["vocab_size"]), k=length - 1)
    write_records(
        folder / "ids.jsonl", [{"input_ids": [*ids, synthetic.END], "labels": [*ids, synthetic.END]}]
    )
    flags = {
        "stage": "pt",
        "model_name_or_path": str(synthetic.save_model(folder / "model", NARROW)),
        "dataset": str(
            write_records(folder / "text.jsonl", [{"text": " ".join(f"w{token}" for token in ids)}])
        ),
        "cutoff_len": length,
        "lora_rank": LORA_RANK,
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        "save_strategy": "no",
        "bf16": False,
    }
    job = Job(runner, str(folder), *((flags | settings, {}) if runner == "llmtune" else (flags, settings)))
    if "failure" in (result := JobProcess(job, folder / "job.log").finish()):
        sys.exit((folder / "job.log").read_text())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32000)
    lengths, table = (SHORT, parser.parse_args().tokens), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, contender in CONTENDERS.items():
            short, long = (step(*contender, length, Path(folder)) for length in lengths)
            table[name] = {
                "peak, MB": long["peak_bytes"] / 1e6,
                "above a short step's": (long["peak_bytes"] - short["peak_bytes"]) / 1e6,
                "loss": long["losses"][0],
            }
    print_table(table, digits=5)


if __name__ == "__main__":
    main()
