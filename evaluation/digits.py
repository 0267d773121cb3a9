"""Teaches SmolVLM-256M-Instruct to read handwritten digits.

    python evaluation/digits.py

The images are scikit-learn's digits: the test set of UCI's "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import argparse
import json
import random
import re
import statistics
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

from harness.commands import print_table, read_records, run_command, train_once, write_records

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Which digit is this? Answer with the digit alone."
TRAINED, HELD_OUT = 240, 120
# An image of 8 by 8 pixels needs no tiles. At half the usual side, it takes 16 tokens.
_SIDE = {"longest_edge": 256}
PROCESSOR = {"do_image_splitting": False, "size": _SIDE, "max_image_size": _SIDE, "image_seq_len": 16}
SETTINGS = {
    "learning_rate": 1e-3,
    "warmup_steps": 0,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 8,
    "bf16": False,
}
_WORDS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905


def write_data(out: Path) -> dict[str, Path]:
    digits, rng, records = load_digits(), random.Random(0), []
    (out / "images").mkdir(parents=True, exist_ok=True)
    for number in rng.sample(range(len(digits.target)), TRAINED + HELD_OUT):
        ink = (255 - digits.images[number] * 255 / 16).astype("uint8")
        Image.fromarray(ink).save(out / (name := f"images/{number}.png"))
        records.append({"image": name, "prompt": QUESTION, "completion": str(digits.target[number])})
    test = records[TRAINED:]
    shuffled = [
        record | {"image": other["image"]}
        for record, other in zip(test, rng.sample(test, HELD_OUT), strict=True)
    ]
    parts = {"train": records[:TRAINED], "test": test, "shuffled": shuffled}
    return {name: write_records(out / f"{name}.jsonl", part) for name, part in parts.items()}


def accuracy(data: Path, name: str, **flags: object) -> dict[str, float]:
    """An untuned model is right if the first digit that it names is, in any wording."""
    file = data.with_name(f"{name}.predictions.jsonl")
    run_command("predict", dataset=data, output_file=file, max_new_tokens=12, bf16=False, **flags)
    right = []
    for reply, record in zip(read_records(file), read_records(data), strict=True):
        match = re.search(rf"\d|\b({'|'.join(_WORDS)})\b", reply["prediction"].lower())
        right.append(bool(match) and match[0] in (record["completion"], _WORDS[int(record["completion"])]))
    return {"accuracy": statistics.fmean(right)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/digits"))
    args = parser.parse_args()
    data = write_data(out := args.output_dir.resolve())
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
