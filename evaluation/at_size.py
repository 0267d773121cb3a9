"""Takes models of real size from a data file to an export, through the commands that a user would give.

    python evaluation/at_size.py DATA/banking77_test.csv [--parts real lora qlora]

`real` takes SmolLM2-1.7B-Instruct through sft, a kill, a resume, eval, export and serve. Its data is ten
categories of BANKING77 (Casanueva et al., 2020; CC BY 4.0). `lora` and `qlora` take a model in the shape of
Llama 3.1 8B, with random weights, through two steps and an export. `lora` is killed and resumed between them.

It needs Linux, 24 GB of memory and 50 GB of disk.
"""

import argparse
import csv
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from openai import OpenAI
from transformers import AutoConfig, AutoModelForCausalLM

import llmtune
from commands import curve, print_table, write_records
from gpu import inputs
from gpu.works import SIZES, Work
from llmtune.models.loading.layered import skeleton
from llmtune.models.shards import Shards

REAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CATEGORIES, HELD_OUT, SERVED = 10, 40, 8
table: dict[str, dict[str, float]] = {}


def measured(name: str, *words: object, kill_at: Path | None = None, **flags: object) -> None:
    """Runs a command, and kills it once `kill_at` exists. Its own memory leaves out mapped files."""
    command = [
        sys.executable,
        "-m",
        "llmtune",
        *words,
        *(f"--{flag}={value}" for flag, value in flags.items()),
    ]
    began, process, private, resident = time.monotonic(), psutil.Popen(command), 0, 0
    while process.poll() is None:
        memory = process.memory_info()
        private, resident = max(private, memory.rss - memory.shared), max(resident, memory.rss)
        if kill_at and kill_at.exists():
            process.kill()
        time.sleep(0.02)
    if process.returncode != (-signal.SIGKILL if kill_at else 0):
        raise subprocess.CalledProcessError(process.returncode, command)
    table[name] = {
        "seconds": time.monotonic() - began,
        "own GB": private / 1e9,
        "with mapped files": resident / 1e9,
    }
    print_table(table)


def killed_and_resumed(name: str, run: Path, step: int, **flags: object) -> None:
    shutil.rmtree(run, ignore_errors=True)
    flags |= {"output_dir": run, "save_steps": step, "logging_steps": 1}
    measured(f"{name}, until the kill", kill_at=run / f"checkpoint-{step}", **flags)
    assert not (run / "train_results.json").exists()
    measured(f"{name}, resumed", **flags)
    assert list(curve(run, "loss")) == list(range(1, flags["max_steps"] + 1))


def real(data: Path, out: Path) -> None:
    with data.open(encoding="utf-8", newline="") as file:
        tickets = list(csv.DictReader(file))
    categories = random.Random(0).sample(sorted({ticket["category"] for ticket in tickets}), CATEGORIES)
    tickets = [ticket for ticket in tickets if ticket["category"] in categories]
    random.Random(0).shuffle(tickets)
    held_out, trained = tickets[:HELD_OUT], tickets[HELD_OUT:]
    run, prompt = out / "real", f"Reply only with the ticket's category: {', '.join(categories)}."
    flags = {"prompt_column": "text", "response_column": "category", "system_prompt": prompt, "max_steps": 40}
    dataset = write_records(out / "train.jsonl", trained)
    killed_and_resumed("1.7B sft", run, 20, model_name_or_path=REAL, dataset=dataset, **flags)

    test = write_records(out / "test.jsonl", held_out)
    measured("1.7B eval", "eval", model_name_or_path=run, dataset=test, compare="base", max_new_tokens=16)
    export = {"export_dir": out / "real-export", "overwrite_export_dir": True}
    measured("1.7B export", "export", model_name_or_path=run, **export)
    shutil.rmtree(out / "cache", ignore_errors=True)
    for start in ("first", "second"):
        began = time.monotonic()
        with llmtune.serve(run, port=0, cache_dir=out / "cache") as server:
            seconds, client = time.monotonic() - began, OpenAI(base_url=server.url, api_key="unused")
            right = 0
            for ticket in held_out[:SERVED]:
                chat = [{"role": "user", "content": ticket["text"]}]
                reply = client.chat.completions.create(model=server.model, messages=chat, temperature=0)
                right += reply.choices[0].message.content == ticket["category"]
        print(
            f"The {start} server was ready in {seconds:.0f} s, and got {right} of {SERVED} right.", flush=True
        )


def random_8b(folder: Path) -> Path:
    """Writes it one tensor at a time, from one pool of random numbers, which is quick."""
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        tokens = {"bos_token_id": None, "eos_token_id": inputs.END, "pad_token_id": inputs.PAD}
        config = AutoConfig.for_model(**SIZES["full"].models["large"], **tokens, dtype=torch.bfloat16)
        shapes = skeleton(AutoModelForCausalLM, config, False).state_dict()
        shards = Shards(folder, shapes, 5e9)
        pool = torch.empty(600_000_000, dtype=torch.bfloat16).normal_(std=config.initializer_range)
        for name, meta in shapes.items():
            start = random.Random(name).randrange(len(pool) - meta.numel())
            numbers = pool[start : start + meta.numel()]
            shards.write(name, torch.ones_like(numbers) if "norm" in name else numbers)
        config.save_pretrained(folder)
        inputs.tokenizer(config.vocab_size).save_pretrained(folder)
    return folder


def shaped(name: str, out: Path, **flags: object) -> None:
    [records] = inputs.records(Work("sft", "large", 4, [], length=64), SIZES["full"], 1)
    (dataset := out / "words.json").write_text(json.dumps(records))
    flags |= {"model_name_or_path": random_8b(out / "8b"), "dataset": dataset, "max_steps": 2}
    flags |= {"per_device_train_batch_size": 2}
    if "quantization_bit" in flags:  # a CPU takes minutes to quantize at each start
        measured(f"8B {name}", output_dir=out / name, overwrite_output_dir=True, **flags)
    else:
        killed_and_resumed(f"8B {name}", out / name, 1, **flags)
    measured(f"8B {name} export", "export", model_name_or_path=out / name, export_dir=out / "8b-export")
    shutil.rmtree(out / "8b-export")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--parts", nargs="+", choices=["real", "lora", "qlora"], default=["real", "lora", "qlora"]
    )
    parser.add_argument("--output_dir", type=Path, default=Path("runs/at-size"))
    args = parser.parse_args()
    (out := args.output_dir.resolve()).mkdir(parents=True, exist_ok=True)
    if "real" in args.parts:
        real(args.data, out)
    if "lora" in args.parts:
        shaped("LoRA", out)
    if "qlora" in args.parts:
        shaped("QLoRA", out, quantization_bit=4)


if __name__ == "__main__":
    main()
