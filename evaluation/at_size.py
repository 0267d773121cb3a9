"""Takes models of real size from a data file to an export, through the commands that a user would give.

    python evaluation/at_size.py DATA [--parts real lora qlora]

`real` takes SmolLM2-1.7B-Instruct through sft, a kill, a resume, eval, export and serve. Its data is ten
categories of BANKING77. `lora` and `qlora` take a model in the shape of Llama 3.1 8B, with random weights,
through two steps and an export. `lora` is killed and resumed between the steps.

It needs Linux, 24 GB of memory and 50 GB of disk.
"""

import argparse
import csv
import json
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from openai import OpenAI
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import llmtune
from harness import synthetic
from harness.commands import command_line, curve, print_table, write_records
from harness.shapes import SIZES

REAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CATEGORIES, HELD_OUT, SERVED = 10, 40, 8
table: dict[str, dict[str, float]] = {}


def measured(name: str, *words: object, kill_at: Path | None = None, **flags: object) -> None:
    """Runs a command, and kills it once `kill_at` exists. Its private memory leaves out mapped files."""
    command = command_line(*words, **flags)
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
        "private GB": private / 1e9,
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


def save_random_model(folder: Path, shape: dict) -> Path:
    """Fills one shard at a time from one pool of random numbers, which is quick and needs little memory."""
    if (folder / "tokenizer.json").exists():
        return folder
    config = synthetic.model_config(shape)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    largest = max(weight.numel() for weight in skeleton.values())
    pool = torch.empty(2 * largest, dtype=torch.bfloat16).normal_(std=config.initializer_range)

    def random_weight(name: str) -> torch.Tensor:
        start = random.Random(name).randrange(largest)
        weight = pool[start : start + skeleton[name].numel()].view(skeleton[name].shape)
        return torch.ones_like(weight) if "norm" in name else weight.clone()

    config.save_pretrained(folder)
    shards = split_torch_state_dict_into_shards(skeleton, max_shard_size="5GB")
    for file, names in shards.filename_to_tensors.items():
        save_file({name: random_weight(name) for name in names}, folder / file, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    synthetic.tokenizer(config.vocab_size).save_pretrained(folder)
    return folder


def random_8b(name: str, out: Path, **flags: object) -> None:
    [records] = synthetic.make_rounds("sft", SIZES["full"], "large", 4, length=64)
    model = save_random_model(out / "8b", SIZES["full"].models["large"])
    dataset = write_records(out / "words.jsonl", records)
    flags |= {"model_name_or_path": model, "dataset": dataset, "max_steps": 2}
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
        real(args.data / "pretrain" / "banking77_test.csv", out)
    if "lora" in args.parts:
        random_8b("LoRA", out)
    if "qlora" in args.parts:
        random_8b("QLoRA", out, quantization_bit=4)


if __name__ == "__main__":
    main()
