"""Keeps a few answers of each rollout, with their scores, in the run directory."""

import json
from collections.abc import Sequence
from pathlib import Path

from llmtune.rl.rollouts import Answer
from llmtune.runs import atomic
from llmtune.runs.directory import ROLLOUTS

KEPT = 4


def record(run: Path, answers: Sequence[Answer], step: int, split: str) -> None:
    with atomic.saving(run), (run / ROLLOUTS).open("a", encoding="utf-8", errors="backslashreplace") as file:
        for answer in answers[:KEPT]:
            completion = answer.completion
            entry = {
                "step": step,
                "split": split,
                "prompt": completion.prompt.extras["messages"][-1]["content"],
                "answer": completion.text,
                "reward": answer.score,
                "kl": answer.kl,
                "stopped": completion.stopped,
            }
            notes = {name: value for name, value in completion.notes.items() if name not in entry}
            print(json.dumps(entry | notes, ensure_ascii=False, default=str), file=file)


def rewind(run: Path, step: int) -> None:
    """Forgets what came after the checkpoint that a run resumes from, since it will come again."""

    def is_earlier(line: bytes) -> bool:
        entry = json.loads(line)
        return entry["step"] < step or (entry["step"] == step and entry["split"] == "eval")

    if (path := run / ROLLOUTS).exists():
        lines = path.read_bytes().split(b"\n")[:-1]  # a kill may have cut the last one short
        with atomic.saving(run):
            atomic.write(path, b"".join(line + b"\n" for line in lines if is_earlier(line)))
