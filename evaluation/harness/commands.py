"""Runs the `llmtune` command, reads a run's files, and prints tables."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path


def command_line(*words: object, **flags: object) -> list[str]:
    arguments = [*map(str, words), *(f"--{flag}={value}" for flag, value in flags.items())]
    return [sys.executable, "-m", "llmtune", *arguments]


def run_command(*words: object, **flags: object) -> None:
    command = command_line(*words, **flags)
    print(f"\n$ {shlex.join(command[2:])}", file=sys.stderr, flush=True)
    subprocess.run(command, stdout=sys.stderr, check=True)


def check(**flags: object) -> dict:
    """Returns what `llmtune check --json` prints."""
    return json.loads(subprocess.check_output(command_line("check", json=True, **flags)))


def train_once(output_dir: Path, **flags: object) -> Path:
    """Trains unless this very command has finished there. Delete the folder to measure afresh."""
    marker, command = output_dir / "command.txt", repr(sorted(flags.items()))
    if not (marker.exists() and marker.read_text() == command):
        run_command(output_dir=output_dir, overwrite_output_dir=True, **flags)
        marker.write_text(command)
    return output_dir


def write_records(path: Path, records: Iterable[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def read_records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def final_metrics(run: Path) -> dict[str, float]:
    return json.loads((run / "train_results.json").read_text())


def curve(run: Path, name: str) -> dict[int, float]:
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[name] for entry in history if name in entry}


def print_table(rows: dict[str, dict[str, float]], digits: int = 3) -> None:
    names = list(next(iter(rows.values())))
    print(f"\n| | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for label, row in rows.items():
        print(f"| {label} | {' | '.join(f'{row[name]:.{digits}g}' for name in names)} |", flush=True)
