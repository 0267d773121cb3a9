"""Measures the peak memory of `llmtune predict` as the prompts grow in number, and what killing it loses.

    python evaluation/long_predictions.py [--prompts 10000 100000] [--kills 3]

The model is a tiny one with random weights, so that its own memory hides nothing.
"""

import argparse
import filecmp
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import GenerationConfig

from harness import reward, synthetic
from harness.commands import command_line, print_table, write_records
from harness.shapes import SIZES

SHAPE = SIZES["tiny"].models["small"]
FLAGS = {
    "reward_function": f"{reward.__file__}:token_sum",
    "keep": "best",
    "num_generations": 2,
    "max_new_tokens": 3,
    "bf16": False,
}


def write_prompts(path: Path, count: int) -> Path:
    rng, tokens = random.Random(0), range(len(synthetic.SPECIAL), SHAPE["vocab_size"])
    prompts = (" ".join(f"w{token}" for token in rng.choices(tokens, k=4)) for _ in range(count))
    return write_records(path, ({"prompt": prompt, "notes": prompt * 50} for prompt in prompts))


def start(output_file: Path, **flags: object) -> subprocess.Popen:
    command = command_line("predict", output_file=output_file, **flags, **FLAGS)
    return subprocess.Popen(command, stdout=sys.stderr)


def measure(output_file: Path, **flags: object) -> dict[str, float]:
    _, status, usage = os.wait4(start(output_file, **flags).pid, 0)
    assert status == 0
    # A child starts with the peak of its parent, which must not be what is measured.
    assert usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "peak MB": usage.ru_maxrss * 1024 / 1e6,
        "file MB": output_file.stat().st_size / 1e6,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
    }


def kill_after_some_progress(output_file: Path, rng: random.Random, **flags: object) -> None:
    def size() -> int:
        return output_file.stat().st_size if output_file.exists() else 0

    earlier = size()
    with start(output_file, **flags) as process:
        while size() <= earlier and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 2))
        assert process.poll() is None, "The job ended before the kill. Give more --prompts."
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--kills", type=int, default=3, help="of the job with the first number of prompts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, rows, rng = Path(scratch), {}, random.Random(0)
        model = synthetic.save_model(out / "model", SHAPE)
        # Half of the tokens end a completion, so that most completions are finished.
        stops = [synthetic.END, *range(len(synthetic.SPECIAL), SHAPE["vocab_size"], 2)]
        GenerationConfig(eos_token_id=stops).save_pretrained(model)
        for count in args.prompts:
            flags = {"model_name_or_path": model, "dataset": write_prompts(out / f"{count}.jsonl", count)}
            rows[f"{count:,} prompts"] = measure(unbroken := out / f"{count}.best.jsonl", **flags)
            if args.kills and count == args.prompts[0]:
                for _ in range(args.kills):
                    kill_after_some_progress(out / "killed.jsonl", rng, **flags)
                measure(out / "killed.jsonl", **flags)
                is_same = filecmp.cmp(out / "killed.jsonl", unbroken, shallow=False)
                print(f"After {args.kills} kills, the file is {'the same' if is_same else 'DIFFERENT'}.")
        print_table(rows, digits=4)


if __name__ == "__main__":
    main()
