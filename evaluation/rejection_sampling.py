"""Tunes SmolLM2-135M-Instruct on those of its own verdicts on film reviews that are right.

    python evaluation/rejection_sampling.py DATA

The control trains on as many of the model's verdicts, which no reward has chosen.
"""

import argparse
from pathlib import Path

from harness.commands import read_records, run_command, train_once, write_records
from sentiment_rlhf import read_sentences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Is this film review positive or negative? Answer with one word."
GRADING = {"answer_pattern": "(?i)positive|negative"}
DECODING = {"max_new_tokens": 14, "bf16": True}


def write_reviews(path: Path, sentences: list[tuple[str, bool]]) -> Path:
    records = (
        {"prompt": f'"{sentence}"\n{QUESTION}', "answer": "positive" if is_positive else "negative"}
        for sentence, is_positive in sentences
    )
    return write_records(path, records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/rejection_sampling"))
    args = parser.parse_args()
    out, folder = args.output_dir.resolve(), args.data / "sentiment"
    prompts = write_reviews(out / "prompts.jsonl", read_sentences(folder / "sst2_train.tsv")[:320])
    held_out = write_reviews(out / "held_out.jsonl", read_sentences(folder / "sst2_dev.tsv")[:400])

    sampling = {"model_name_or_path": MODEL, "dataset": prompts, **DECODING}
    best, unselected = out / "best.jsonl", out / "unselected.jsonl"
    selection = {"reward_function": "label", "keep": "best", "min_reward": 1, **GRADING}
    run_command("predict", **sampling, **selection, output_file=best)
    run_command("predict", **sampling, num_generations=2, keep="all", output_file=unselected)

    size = len(read_records(best))
    training = {"model_name_or_path": MODEL, "max_samples": size, "num_train_epochs": 1, "bf16": True}
    run = train_once(out / "best", dataset=best, **training)
    control = train_once(out / "control", dataset=unselected, **training)

    comparison = {"metric": "label", "compare": f"base,{control}", "output_file": out / "results.json"}
    run_command("eval", model_name_or_path=run, dataset=held_out, **comparison, **GRADING, **DECODING)


if __name__ == "__main__":
    main()
