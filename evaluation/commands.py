"""What the recipes share: they train through the `llmtune` command, and measure with plain libraries."""

import itertools
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import GenerationConfig


def llmtune(**flags: object) -> float:
    """Runs the command, and returns the minutes that it took."""
    began = time.monotonic()
    command(**flags, overwrite_output_dir=True)
    return (time.monotonic() - began) / 60


def train_once(output_dir: Path, **flags: object) -> Path:
    """Trains unless this very command has finished there. Delete the folder to measure afresh."""
    mark, asked = output_dir / "command.txt", repr(sorted(flags.items()))
    if not (mark.exists() and mark.read_text() == asked):
        llmtune(output_dir=output_dir, **flags)
        mark.write_text(asked)
    return output_dir


def evaluate(**flags: object) -> None:
    command("eval", **flags)


def command(*name: str, **flags: object) -> None:
    words = [*name, *(word for flag, value in flags.items() for word in (f"--{flag}", str(value)))]
    print(f"\n$ llmtune {shlex.join(words)}", flush=True)
    subprocess.run([sys.executable, "-m", "llmtune", *words], check=True)


def write_records(path: Path, rows: Iterable[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def results(run: Path) -> dict[str, float]:
    return json.loads((run / "train_results.json").read_text())


def curve(run: Path, name: str) -> dict[int, float]:
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[name] for entry in history if name in entry}


@torch.no_grad()
def sample(
    model, prompts: list[list[int]], max_new_tokens: int, stop: int, batch: int = 64
) -> list[list[int]]:
    """From the model's whole distribution, each answer up to and with its stop token."""
    torch.manual_seed(0)
    config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=max_new_tokens, eos_token_id=stop, pad_token_id=stop
    )
    answers = []
    # Given a slice of the prompts' states, torch may copy the head's weight once for each prompt.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous()):
        for start in range(0, len(prompts), batch):
            rows = prompts[start : start + batch]
            width = max(map(len, rows))
            ids = torch.tensor([[stop] * (width - len(row)) + row for row in rows])
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
            output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
            answers += output[:, width:].tolist()
    return [answer[: answer.index(stop) + 1] if stop in answer else answer for answer in answers]


def distinct_bigrams(answers: list[list[int]]) -> float:
    bigrams = [pair for answer in answers for pair in itertools.pairwise(answer)]
    return len(set(bigrams)) / len(bigrams)


def print_table(rows: dict[str, dict[str, float]]) -> None:
    names = list(next(iter(rows.values())))
    print(f"\n| | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for label, row in rows.items():
        print(f"| {label} | {' | '.join(f'{row[name]:.3g}' for name in names)} |")
