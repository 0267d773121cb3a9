"""Puts the same 5-shot MMLU questions to SmolLM2-135M through llmtune and through lm-evaluation-harness.

    python evaluation/choice_speed.py DATA

The harness uses its own prompt. Both compute in fp32, and each one's time includes loading the model and the
questions.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import lm_eval
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import llmtune
import llmtune.commands.evaluation.evaluate  # neither side is timed importing
from harness.commands import print_table, write_records

MODEL, LETTERS = "HuggingFaceTB/SmolLM2-135M", "ABCD"
Answers = dict[str, list[float]]  # each question's log-probabilities of the letters


def write_task(exam: Path, subject: str, scratch: Path) -> None:
    """The harness's own task, with local files in place of the Hub's."""
    files = {}
    for split in ("dev", "test"):
        with (exam / split / f"{subject}_{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = [
                {"question": question, "choices": choices, "answer": LETTERS.index(answer)}
                for question, *choices, answer in csv.reader(file)
            ]
        files[split] = str(write_records(scratch / f"{subject}_{split}.jsonl", rows))
    tasks = Path(lm_eval.__file__).parent / "tasks" / "mmlu" / "default"
    task = yaml.safe_load((tasks / f"mmlu_{subject}.yaml").read_bytes())
    task = yaml.safe_load((tasks / task.pop("include")).read_bytes()) | task
    task |= {
        "task": subject,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files},
    }
    (scratch / f"{subject}.yaml").write_text(yaml.safe_dump(task))


def by_harness(args: argparse.Namespace, scratch: Path) -> Answers:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = lm_eval.simple_evaluate(
        HFLM(MODEL, dtype=torch.float32, device=device, batch_size=args.harness_batch_size),
        tasks=args.subjects,
        task_manager=TaskManager(include_path=scratch, include_defaults=False),
        num_fewshot=5,
        limit=args.max_samples,
        bootstrap_iters=0,
    )
    return {
        f"{subject} {sample['doc_id']}": [logprob for logprob, _ in sample["filtered_resps"]]
        for subject, samples in results["samples"].items()
        for sample in samples
    }


def by_llmtune(args: argparse.Namespace, scratch: Path) -> Answers:
    results = llmtune.evaluate(
        MODEL,
        task="mmlu",
        dataset=args.data / "mmlu",
        subjects=",".join(args.subjects),
        max_samples=args.max_samples,
        bf16=False,
        output_file=scratch / "results.json",
    )
    return {item["item"]: item["logprobs"] for item in results.items}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--subjects", nargs="+", help="default: all in the folder")
    parser.add_argument("--max_samples", type=int, help="questions of each subject")
    parser.add_argument("--harness_batch_size", type=int, default=1)
    args = parser.parse_args()
    exam = args.data / "mmlu"
    args.subjects = args.subjects or sorted(
        path.stem.removesuffix("_test") for path in exam.glob("test/*.csv")
    )
    answers, table = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        for subject in args.subjects:
            write_task(exam, subject, Path(scratch))
        for name, answer in (("llmtune", by_llmtune), ("lm-evaluation-harness", by_harness)):
            began = time.monotonic()
            answers.append(answer(args, Path(scratch)))
            table[name] = {"seconds": time.monotonic() - began}
    print_table(table)
    ours, theirs = (torch.tensor([side[key] for key in answers[1]]) for side in answers)
    ours_seconds, their_seconds = (row["seconds"] for row in table.values())
    print(
        f"\nllmtune is {their_seconds / ours_seconds:.2f} times as fast. The two choose alike on "
        f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(ours)} questions, and no log-probability "
        f"differs by more than {(ours - theirs).abs().max():.1g}."
    )


if __name__ == "__main__":
    main()
