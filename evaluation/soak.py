"""Kills runs of every stage at random moments, resumes them, and compares them with unbroken runs.

    python evaluation/soak.py [--kills 100] [--seed 0]

A run has lost nothing if its weights, tokenizer, logs and rollouts equal those of the unbroken run. The model
is a tiny one with random weights, and each attempt is a fork, so that it does not wait for the imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import matplotlib.figure  # noqa: F401 (every fork would import it)
import torch
from safetensors.numpy import load

import llmtune
import llmtune.stages.online  # every fork would import it
from harness import synthetic
from harness.commands import read_records
from harness.reward import token_sum
from harness.shapes import SIZES

STAGES = ("pt", "sft", "rm", "dpo", "kto", "ppo", "grpo", "distill")
_FORKS = multiprocessing.get_context("fork")
_RECORDS, _MOST_KILLS_A_RUN = 11, 3
_DATA_LIKE = {"pt": "sft", "kto": "dpo"}
_ONLINE = {"reward_function": token_sum, "max_new_tokens": 6}
_OF_STAGE = {
    "pt": {"cutoff_len": 48, "finetuning_type": "full"},
    "sft": {"lora_dropout": 0.2},
    "ppo": {**_ONLINE, "ppo_buffer_size": 2, "ppo_target": 1, "num_train_epochs": 1},
    "grpo": {**_ONLINE, "num_generations": 2, "grpo_epochs": 2, "grpo_kl_coef": 0.1, "num_train_epochs": 1},
    "distill": {"distill_on": "samples", "max_new_tokens": 6},
}
_SAVING = [
    {"save_steps": 2},
    {"save_steps": 3, "save_total_limit": 1},
    {"save_minutes": 0.005},
    {"save_strategy": "no"},
    {"save_steps": 2, "eval_steps": 2, "load_best_model_at_end": True},
]
_COMPARED = ("*.safetensors", "tokenizer.json", "chat_template.jinja", "rollouts.jsonl")


def settings(stage: str, model: Path, teacher: Path, rng: random.Random) -> dict:
    [records] = synthetic.make_rounds(_DATA_LIKE.get(stage, stage), SIZES["tiny"], "small", _RECORDS)
    if stage == "pt":
        records = [{"text": record["completion"][0]["content"]} for record in records]
    flags = {
        "stage": stage,
        "model": model,
        "dataset": records,
        "val_size": 2,
        "use_cpu": True,
        "bf16": False,
    }
    if stage == "distill":
        flags["teacher_model"] = teacher
    flags |= {
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "logging_steps": rng.choice([1, 3, 4]),
    }
    return flags | _OF_STAGE.get(stage, {}) | rng.choice(_SAVING)


def start(flags: dict, run: Path) -> multiprocessing.Process:
    def train() -> None:
        torch.set_num_threads(1)
        log = os.open(run.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        llmtune.train(output_dir=run, cache_dir=run.with_suffix(".cache"), **flags)

    process = _FORKS.Process(target=train)
    process.start()
    return process


def kill(process: multiprocessing.Process, run: Path, seconds: float, rng: random.Random) -> str | None:
    """Kills the run and says how, unless it ends first. Some kills wait for the short final save."""
    how = rng.choices(["SIGKILL", "SIGTERM", "SIGKILL in the final save"], [5, 2, 3])[0]
    if "final" in how:
        awaited, seconds = rng.choice([(".partial/final", 0.05), (".final", 0.005)])
        while process.is_alive() and not (run / awaited).exists():
            time.sleep(0.0005)
    process.join(rng.uniform(0, seconds))
    if process.exitcode is None:
        os.kill(process.pid, signal.Signals[how.split()[0]])
    process.join()
    return how if process.exitcode in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM) else None


def without_times(logs: list[dict]) -> list[dict]:
    timeless = [
        {key: value for key, value in log.items() if not key.endswith(("runtime", "second"))} for log in logs
    ]
    return [log for log in timeless if log.keys() - {"status", "step", "max_steps"}]


def contents(run: Path) -> dict:
    files: dict = {file.name: file.read_bytes() for pattern in _COMPARED for file in run.glob(pattern)}
    for file in run.glob("*.safetensors"):  # their headers have no fixed order
        files[file.name] = {key: weight.tolist() for key, weight in load(files[file.name]).items()}
    files["metrics.jsonl"] = without_times(read_records(run / "metrics.jsonl"))
    state = json.loads((run / "trainer_state.json").read_bytes())
    files["trainer_state.json"] = without_times(state["log_history"])
    return files


def soak(flags: dict, folder: Path, max_kills: int, rng: random.Random) -> tuple[list[str], list[str]]:
    """Returns the kills of one run, and what it has lost."""
    unbroken, broken, began = folder / "unbroken", folder / "broken", time.monotonic()
    (process := start(flags, unbroken)).join()
    assert process.exitcode == 0, unbroken.with_suffix(".log").read_text()
    seconds, kills = time.monotonic() - began, []
    while not (broken / "train_results.json").exists() or (broken / ".final").exists():
        process = start(flags, broken)
        if len(kills) < max_kills and (how := kill(process, broken, seconds / (len(kills) + 1), rng)):
            kills.append(how)
            continue
        process.join()
        if process.exitcode:
            return kills, [broken.with_suffix(".log").read_text()[-2000:]]
    expected, actual = contents(unbroken), contents(broken)
    return kills, [name for name in expected if actual.get(name) != expected[name]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, by_stage, by_kind, runs, losses = random.Random(args.seed), Counter(), Counter(), 0, 0
    max_kills = min(_MOST_KILLS_A_RUN, max(args.kills // len(STAGES), 1))  # every stage gets a turn
    with tempfile.TemporaryDirectory() as scratch:
        with _FORKS.Pool(1) as pool:  # torch's threads would not survive a fork
            model, teacher = (
                pool.apply(synthetic.save_model, (Path(scratch, name), SIZES["tiny"].models[name]))
                for name in ("small", "large")
            )
        while (left := args.kills - by_stage.total()) > 0:
            stage, folder = min(STAGES, key=by_stage.__getitem__), Path(tempfile.mkdtemp(dir=scratch))
            flags = settings(stage, model, teacher, rng)
            kills, lost = soak(flags, folder, min(left, max_kills), rng)
            by_stage[stage] += len(kills)
            by_kind.update(kills)
            runs, losses = runs + 1, losses + bool(lost)
            saving = {name: value for name, value in flags.items() if name.startswith("save_")}
            print(f"{stage} {saving} {kills}: {f'LOST {lost}' if lost else 'nothing lost'}", flush=True)
            if lost and not kills:
                return 1
    print(f"{args.kills} kills of {runs} runs, of which {losses} lost something.")
    print(dict(by_stage), dict(by_kind), sep="\n")
    return int(bool(losses))


if __name__ == "__main__":
    sys.exit(main())
