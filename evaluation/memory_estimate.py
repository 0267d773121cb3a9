"""Holds the memory that `llmtune check` estimates against the peak of real runs on a CPU.

    python evaluation/memory_estimate.py SCRATCH            # every run, which needs 22 GB of memory
    python evaluation/memory_estimate.py SCRATCH 135M       # those whose names start so

The peak is a process's resident memory from the first step to the last. It needs Linux.
"""

import argparse
import random
import sys
from pathlib import Path

import llmtune
from at_size import save_random_model
from harness.commands import print_table, write_records
from harness.job import Job, JobProcess
from published_shapes import PUBLISHED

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


def compare(name: str, scratch: Path) -> dict[str, float]:
    size, flags = (
        name.split()[0],
        {"per_device_train_batch_size": 4, "max_steps": 2, "use_cpu": True} | RUNS[name],
    )
    model = MODELS[size] if isinstance(MODELS[size], str) else save_random_model(scratch / size, MODELS[size])
    dataset = write_records(scratch / "records.jsonl", records(flags.get("stage", "sft")))
    flags |= {"model_name_or_path": str(model), "dataset": str(dataset), "save_strategy": "no"}
    memory = llmtune.check(**flags).findings["memory"]
    if "failure" in (result := JobProcess(Job("peak", flags=flags), scratch / "runs.log").finish()):
        sys.exit(result["failure"])
    estimate, peak = memory["estimate_bytes"], result["peak_bytes"]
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
