"""Trains a hypernetwork to put a document's numbers into an adapter, and tests it on new documents.

    python evaluation/context_to_lora.py

Each document is a few generated sentences, one of which holds a random code. The prompt asks for that code.
"""

import argparse
import random
import statistics
from pathlib import Path

from harness.commands import final_metrics, print_table, read_records, run_command, train_once, write_records

MODEL, DIGITS = "distilbert/distilgpt2", 4
PROMPT, BLANK = "The code is", "Nothing is written here."
_SAYINGS = ("The code is {}.", "Use the code {}.", "Today's code: {}.", "She set the code to {}.")
_OTHERS = (
    "",
    "",
    "It rained all day.",
    "The door is blue.",
    "We left at noon.",
    "Bring a coat.",
    "Nobody came.",
)
_FLAGS = {"model_name_or_path": MODEL, "template": "plain", "num_train_epochs": 1, "bf16": False}


def make_records(codes: list[int], rng: random.Random) -> list[dict[str, str]]:
    """The digits stand apart, so that each is one token."""
    records = []
    for code in codes:
        digits = " ".join(f"{code:0{DIGITS}}")
        sentences = (rng.choice(_OTHERS), rng.choice(_SAYINGS).format(digits), rng.choice(_OTHERS))
        records.append(
            {"context": " ".join(filter(None, sentences)), "prompt": PROMPT, "response": f" {digits}"}
        )
    return records


def accuracy(run: Path, records: list[dict[str, str]], file: Path) -> dict[str, float]:
    """Decodes greedily, so that a wrong digit is not corrected before the next."""
    output = file.with_suffix(".predictions.jsonl")
    flags = {"dataset": write_records(file, records), "output_file": output, "max_new_tokens": DIGITS + 2}
    run_command("predict", model_name_or_path=run, bf16=False, **flags)
    predictions = [line["prediction"].split() for line in read_records(output)]
    pairs = list(zip(predictions, (record["response"].split() for record in records), strict=True))
    right = sum(digit == expected for pair in pairs for digit, expected in zip(*pair, strict=False))
    return {
        "per token": right / (DIGITS * len(pairs)),
        "exact": statistics.fmean(prediction == code for prediction, code in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/context-to-lora"))
    parser.add_argument("--records", type=int, default=9600, help="to train on")
    parser.add_argument("--held_out", type=int, default=200)
    args = parser.parse_args()
    out, rng = args.output_dir, random.Random(0)
    codes = rng.sample(range(10**DIGITS), 10**DIGITS)  # no held-out code is trained on, in any document
    test = make_records(codes[: args.held_out], rng)
    train = make_records(rng.choices(codes[args.held_out :], k=args.records), rng)
    others = zip(test, [*test[1:], test[0]], strict=True)
    wrong = [record | {"context": other["context"]} for record, other in others]
    data = {"dataset": write_records(out / "train.jsonl", train)}
    sets = {
        name: write_records(out / f"{name}.jsonl", records)
        for name, records in {"unseen": test, "wrong": wrong}.items()
    }

    flags = {"finetuning_type": "hypernet", "lora_target": "mlp.c_proj", "per_device_train_batch_size": 16}
    flags |= {"warmup_steps": 20, "eval_dataset": ",".join(f"{name}={file}" for name, file in sets.items())}
    run = train_once(out / "hypernet", **_FLAGS, **data, **flags, eval_steps=200)
    lora = train_once(out / "lora", **_FLAGS, **data, max_samples=800, learning_rate=1e-3)
    print_table(
        {
            "hypernetwork": accuracy(run, test, sets["unseen"]),
            "hypernetwork, wrong context": accuracy(run, wrong, sets["wrong"]),
            "hypernetwork, no code": accuracy(
                run, [record | {"context": BLANK} for record in test], out / "blank.jsonl"
            ),
            "LoRA, no context": accuracy(
                lora, [record | {"context": ""} for record in test], out / "none.jsonl"
            ),
            "LoRA, context in the prompt": accuracy(lora, test, out / "baseline.jsonl"),
        }
    )
    print(f"\nThe hypernetwork trained for {final_metrics(run)['train_runtime'] / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
