"""Trains a hypernetwork to put a document's numbers into an adapter, and tests it on new documents.

    python evaluation/context_to_lora.py

Each document is a few generated sentences, one of which holds a random code. The prompt asks for that code.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

from commands import command, print_table, results, train_once, write_records
from llmtune.config.requests import parse_request
from llmtune.inference.model import Model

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


def make_records(codes: list[int], noise: random.Random) -> list[dict[str, str]]:
    """The digits stand apart, so that each is one token."""
    records = []
    for code in codes:
        digits = " ".join(f"{code:0{DIGITS}}")
        sentences = (noise.choice(_OTHERS), noise.choice(_SAYINGS).format(digits), noise.choice(_OTHERS))
        records.append(
            {"context": " ".join(filter(None, sentences)), "prompt": PROMPT, "response": f" {digits}"}
        )
    return records


def accuracy(run: Path, records: list[dict[str, str]], file: Path) -> dict[str, float]:
    """Decodes greedily, so that a wrong digit is not corrected before the next."""
    output = file.with_suffix(".predictions.jsonl")
    flags = {"dataset": write_records(file, records), "output_file": output, "max_new_tokens": DIGITS + 2}
    command("predict", model_name_or_path=run, bf16=False, **flags)
    given = [json.loads(line)["prediction"].split() for line in output.read_text().splitlines()]
    pairs = [(own, each["response"].split()) for own, each in zip(given, records, strict=True)]
    right = sum(digit == wanted for pair in pairs for digit, wanted in zip(*pair, strict=False))
    return {
        "per token": right / (DIGITS * len(pairs)),
        "exact": statistics.fmean(own == code for own, code in pairs),
    }


def milliseconds_for_an_adapter(run: Path, records: list[dict[str, str]]) -> float:
    model = Model.open(parse_request("load", {"model_name_or_path": str(run), "bf16": False}))
    scorer, times = model.load().scorer, []
    for record in records:
        began = time.perf_counter()
        scorer.read_context(model.source.contexts.chunks(record["context"]))
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/context-to-lora"))
    parser.add_argument("--records", type=int, default=9600, help="to train on")
    parser.add_argument("--held_out", type=int, default=200)
    args = parser.parse_args()
    out, noise = args.output_dir, random.Random(0)
    codes = noise.sample(range(10**DIGITS), 10**DIGITS)  # no held-out code is trained on, in any document
    test = make_records(codes[: args.held_out], noise)
    train = make_records(noise.choices(codes[args.held_out :], k=args.records), noise)
    others = zip(test, [*test[1:], test[0]], strict=True)
    wrong = [record | {"context": other["context"]} for record, other in others]
    data = {"dataset": write_records(out / "train.jsonl", train)}
    sets = {
        name: write_records(out / f"{name}.jsonl", each)
        for name, each in {"unseen": test, "wrong": wrong}.items()
    }

    own = {"finetuning_type": "hypernet", "lora_target": "mlp.c_proj", "per_device_train_batch_size": 16}
    own |= {"warmup_steps": 20, "eval_dataset": ",".join(f"{name}={file}" for name, file in sets.items())}
    run = train_once(out / "hypernet", **_FLAGS, **data, **own, eval_steps=200)
    lora = train_once(out / "lora", **_FLAGS, **data, max_samples=800, learning_rate=1e-3)
    print_table(
        {
            "hypernetwork": accuracy(run, test, sets["unseen"]),
            "hypernetwork, wrong context": accuracy(run, wrong, sets["wrong"]),
            "hypernetwork, no code": accuracy(
                run, [each | {"context": BLANK} for each in test], out / "blank.jsonl"
            ),
            "LoRA, no context": accuracy(lora, [each | {"context": ""} for each in test], out / "none.jsonl"),
            "LoRA, context in the prompt": accuracy(lora, test, out / "baseline.jsonl"),
        }
    )
    print(f"\nThe hypernetwork trained for {results(run)['train_runtime'] / 60:.1f} minutes.")
    print(f"It makes an adapter in {milliseconds_for_an_adapter(run, test):.0f} ms.")


if __name__ == "__main__":
    main()
