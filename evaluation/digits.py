"""Teaches SmolVLM-256M-Instruct to read handwritten digits, or times that run beside trl.

    python evaluation/digits.py [--benchmark]

The images are scikit-learn's digits: the test set of UCI's "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import argparse
import json
import random
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

from benchmark.measuring import timed
from commands import command, print_table, train_once, write_records

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Which digit is this? Answer with the digit alone."
TRAINED, HELD_OUT, TIMED = 240, 120, 32
# An image of 8 by 8 pixels needs no tiles. At half the usual side, it takes 16 tokens.
_SIDE = {"longest_edge": 256}
PROCESSOR = {"do_image_splitting": False, "size": _SIDE, "max_image_size": _SIDE, "image_seq_len": 16}
SETTINGS = {"learning_rate": 1e-3, "num_train_epochs": 2, "per_device_train_batch_size": 8, "bf16": False}
_WORDS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905


def write_data(out: Path) -> dict[str, Path]:
    digits, noise, records = load_digits(), random.Random(0), []
    (out / "images").mkdir(parents=True, exist_ok=True)
    for number in noise.sample(range(len(digits.target)), TRAINED + HELD_OUT):
        ink = (255 - digits.images[number] * 255 / 16).astype("uint8")
        Image.fromarray(ink).save(out / (name := f"images/{number}.png"))
        records.append({"image": name, "prompt": QUESTION, "completion": str(digits.target[number])})
    test = records[TRAINED:]
    shuffled = [
        each | {"image": other["image"]}
        for each, other in zip(test, noise.sample(test, HELD_OUT), strict=True)
    ]
    parts = {"train": records[:TRAINED], "test": test, "shuffled": shuffled, "timed": records[:TIMED]}
    return {name: write_records(out / f"{name}.jsonl", part) for name, part in parts.items()}


def accuracy(data: Path, name: str, **flags: object) -> dict[str, float]:
    """An untuned model is right if the first digit that it names is, in any wording."""
    file = data.with_name(f"{name}.predictions.jsonl")
    command("predict", dataset=data, output_file=file, max_new_tokens=12, bf16=False, **flags)
    replies = [json.loads(line)["prediction"] for line in file.read_text().splitlines()]
    wanted = [json.loads(line)["completion"] for line in data.read_text().splitlines()]
    named = (re.search(rf"\d|\b({'|'.join(_WORDS)})\b", reply.lower()) for reply in replies)
    right = [
        bool(found) and found[0] in (digit, _WORDS[int(digit)])
        for found, digit in zip(named, wanted, strict=True)
    ]
    return {"accuracy": statistics.fmean(right)}


def benchmark(data: Path, repeats: int) -> None:
    flags = SETTINGS | {"model_name_or_path": MODEL, "dataset": str(data), "save_strategy": "no"}
    job = {"output_dir": str(data.with_name("timed")), "result": str(data.with_name("result.json"))}
    job["flags"] = flags | {"processor_kwargs": PROCESSOR, "overwrite_output_dir": True}
    contenders = {"llmtune": ("llmtune", {})} | {
        f"trl, micro-batch {size}": (
            "trl_images",
            {"per_device_train_batch_size": size, "activation_checkpointing": False},
        )
        for size in (8, 4, 2)
    }
    runs = defaultdict(list)
    for _ in range(repeats):
        for name, (runner, options) in contenders.items():
            runs[name].append(
                timed(sys.executable, runner, job | {"options": options}, data.with_name("timed.log"))
            )
            print(name, runs[name][-1], flush=True)
    columns = ("first epoch", "training", "whole", "peak")
    print_table(
        {
            name: {key: statistics.median(run[key] for run in own) for key in columns}
            for name, own in runs.items()
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/digits"))
    parser.add_argument("--benchmark", action="store_true", help=f"instead, time it on {TIMED} images")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    data = write_data(out := args.output_dir.resolve())
    if args.benchmark:
        benchmark(data["timed"], args.repeats)
        return
    base = {"model_name_or_path": MODEL, "processor_kwargs": json.dumps(PROCESSOR)}
    run = train_once(out / "sft", dataset=data["train"], **base, **SETTINGS)
    print_table(
        {
            "before": accuracy(data["test"], "before", **base),
            "after": accuracy(data["test"], "after", model_name_or_path=run),
            "after, images shuffled": accuracy(data["shuffled"], "shuffled", model_name_or_path=run),
        }
    )


if __name__ == "__main__":
    main()
