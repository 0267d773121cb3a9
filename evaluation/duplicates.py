"""Times `llmtune check` on made-up records, and counts how many planted duplicates and leaks it names.

    python evaluation/duplicates.py DATA --records 20000 100000

A chain of word pairs from Alpaca writes records of Alpaca's lengths. The time is in CPU seconds, with an
empty cache and without the imports. An earlier checkout on PYTHONPATH gives the time to compare with.
"""

import argparse
import itertools
import json
import random
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import llmtune
from harness.commands import print_table, write_records

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANTED = 200  # of each kind


def made_up(alpaca: list[dict], generator: random.Random) -> Iterator[dict]:
    words = " ".join(f"{record['instruction']} {record['output']}" for record in alpaca).split()
    followers = defaultdict(list)
    for word, follower in itertools.pairwise([*words, words[0]]):
        followers[word].append(follower)

    def text(like: str) -> str:
        chain = [generator.choice(words)]
        while len(chain) < max(len(like.split()), 12):  # shorter ones would repeat by chance
            chain.append(generator.choice(followers[chain[-1]]))
        return " ".join(chain)

    for record in itertools.cycle(alpaca):
        yield {
            "prompt": text(f"{record['instruction']} {record['input']}"),
            "response": text(record["output"]),
        }


def retyped(record: dict) -> dict:
    return {"prompt": f"{record['prompt'].upper()} ", "response": record["response"].replace(" ", "  ")}


def edited(record: dict, generator: random.Random) -> dict:
    """Inserts a word for each 40 of the response."""
    words = record["response"].split()
    for _ in range(len(words) // 40):
        words.insert(generator.randrange(len(words)), "indeed")
    return record | {"response": " ".join(words)}


def measure(alpaca: list[dict], count: int, scratch: Path) -> dict[str, float]:
    generator = random.Random(0)
    records = made_up(alpaca, generator)
    training = list(itertools.islice(records, count - 2 * PLANTED))
    long = generator.sample(
        [record for record in training if len(record["response"].split()) >= 40], 4 * PLANTED
    )
    copies = [
        edited(record, generator) if index % 2 else retyped(record) for index, record in enumerate(long)
    ]
    train = write_records(scratch / "train.jsonl", copies[: 2 * PLANTED] + training)
    test = write_records(scratch / "test.jsonl", [*copies[2 * PLANTED :], *itertools.islice(records, 600)])

    began = time.process_time()
    with (scratch / "printed.txt").open("w") as printed, redirect_stdout(printed):
        checked = llmtune.check(model_name_or_path=MODEL, dataset=train, eval_dataset=test, cache_dir=scratch)
    seconds = time.process_time() - began

    # An earlier checkout names no records.
    named = [match["other"] for match in checked.findings.get("duplicate_records", [])]
    leaked = [match["record"] for match in checked.findings.get("leaks", [])]
    duplicates, leaks = (
        sum(int(name.split()[-1]) <= 2 * PLANTED for name in names) for names in (named, leaked)
    )
    return {
        "CPU seconds": seconds,
        "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        f"duplicates, of {2 * PLANTED}": duplicates,
        f"leaks, of {2 * PLANTED}": leaks,
        "others named": len(named) + len(leaked) - duplicates - leaks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--records", type=int, nargs="+", default=[20_000, 100_000])
    args = parser.parse_args()
    alpaca = json.loads((args.data / "sft/alpaca_en_demo.json").read_bytes())
    llmtune.check(model_name_or_path=MODEL, dataset=alpaca[:8])  # for its imports
    table = {}
    for count in args.records:
        with tempfile.TemporaryDirectory() as scratch:
            table[f"{count:,} records"] = measure(alpaca, count, Path(scratch))
    print_table(table, digits=4)


if __name__ == "__main__":
    main()
