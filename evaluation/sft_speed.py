"""Times one epoch of LoRA fine-tuning in llmtune and in trl, on the same model, ids, labels and adapter.

    python evaluation/sft_speed.py DATA_FOLDER

DATA_FOLDER/bench/sft32.json holds the first 32 rows of alpaca_en_demo.json from hiyouga/LLaMA-Factory on
GitHub (written by GPT-4; CC BY-NC 4.0). Each run has a process of its own, and the contenders take turns.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES_PER_STEP, RANK = 8, 8
# Neither side writes checkpoints, so that the time is that of training alone.
SHARED = {"num_train_epochs": 1, "learning_rate": 2e-4, "save_strategy": "no"}

# trl runs without checkpointing, which is faster. A padded batch of 8 then takes over 14 GB, so is left out.
CONTENDERS = {
    "llmtune, defaults": None,
    "trl, micro-batch 1": {"per_device_train_batch_size": 1},
    "trl, padding-free, micro-batch 2": {"per_device_train_batch_size": 2, "padding_free": True},
    "trl, padding-free, micro-batch 4": {"per_device_train_batch_size": 4, "padding_free": True},
    "trl, padding-free, batch 8": {"per_device_train_batch_size": 8, "padding_free": True},
}


def run_llmtune(data: Path, scratch: Path, bf16: bool) -> dict[str, float]:
    import llmtune

    return llmtune.train(
        stage="sft",
        model_name_or_path=MODEL,
        dataset=data,
        output_dir=scratch / "llmtune",
        overwrite_output_dir=True,
        per_device_train_batch_size=EXAMPLES_PER_STEP,
        lora_rank=RANK,
        bf16=bf16,
        **SHARED,
    ).metrics


def run_trl(setting: dict, scratch: Path, bf16: bool) -> dict[str, float]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    rows = [json.loads(line) for line in (scratch / "ids.jsonl").read_text().splitlines()]
    config = trl.SFTConfig(
        output_dir=scratch / "trl",
        gradient_accumulation_steps=EXAMPLES_PER_STEP // setting["per_device_train_batch_size"],
        max_length=None,
        bf16=bf16,
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        **SHARED | setting,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16 if bf16 else torch.float32
    )
    transformers.set_seed(config.seed)
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=datasets.Dataset.from_list(rows).remove_columns("row"),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
    )
    return trainer.train().metrics


def run_one(name: str, data: Path, scratch: Path, bf16: bool) -> None:
    import torch

    setting = CONTENDERS[name]
    metrics = run_llmtune(data, scratch, bf16) if setting is None else run_trl(setting, scratch, bf16)
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {"seconds": metrics["train_runtime"], "gigabytes": peak / 1e9, "loss": metrics["train_loss"]}
    (scratch / "result.json").write_text(json.dumps(result))


def call(*words: object) -> None:
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def compare(folder: Path, data: Path, repeats: int, bf16: bool) -> None:
    results = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "ids.jsonl")
        call("-m", "llmtune", "check", "--model_name_or_path", MODEL, "--dataset", data, "--dump", dump)
        for _ in range(repeats):
            for name, runs in results.items():
                call(__file__, folder, "--run", name, "--scratch", scratch, *["--bf16"] * bf16)
                runs.append(json.loads(Path(scratch, "result.json").read_text()))
                print(f"{name}: {runs[-1]['seconds']:.1f} s", file=sys.stderr)

    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in results.items()
    }
    print("| setting | training time | peak memory | mean loss |\n|---|---|---|---|")
    for name, row in medians.items():
        print(f"| {name} | {row['seconds']:.1f} s | {row['gigabytes']:.1f} GB | {row['loss']:.4f} |")
    ours, *peers = (row["seconds"] for row in medians.values())
    print(f"\nllmtune is {min(peers) / ours:.2f} times as fast as trl at its best.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="instead of fp32")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    data = args.folder / "bench" / "sft32.json"
    if args.run:
        run_one(args.run, data, args.scratch, args.bf16)
    else:
        compare(args.folder, data, args.repeats, args.bf16)


if __name__ == "__main__":
    main()
