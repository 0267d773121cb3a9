"""Times the preparation of chats in llmtune and in trl, and then llmtune's at ten times the rows.

    python evaluation/prepare_speed.py DATA_FOLDER

The chats are made of DATA_FOLDER/sft/dolly_shard.json (Databricks' staff; CC BY-SA 3.0), with one to three
exchanges each. Every message starts with its own number, so that no tokenizer can remember it.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from commands import print_table, write_records
from llmtune.config.parse import parse_settings
from llmtune.data.chat.shaping import open_shaper
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.splits import prepare_splits
from llmtune.models.loading.source import open_model

MODEL, CUTOFF = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048


def chats(folder: Path, count: int):
    rows, generator = json.loads((folder / "sft" / "dolly_shard.json").read_bytes()), random.Random(0)
    for number in range(count):
        exchanges = generator.sample(rows, generator.randint(1, 3))
        turns = [
            (role, row[column])
            for row in exchanges
            for role, column in (("user", "instruction"), ("assistant", "response"))
        ]
        yield {"messages": [{"role": role, "content": f"{number}. {text}"} for role, text in turns]}


def time_llmtune(data: Path, scratch: str) -> float:
    config = parse_settings({"model": MODEL, "dataset": data, "cache_dir": scratch, "cutoff_len": CUTOFF})
    source = open_model(config.for_loader().replace(cache_dir=None))
    began = time.monotonic()
    encoder = ChatEncoder(open_shaper(source.tokenizer, source.stops, config.for_stage()), CUTOFF)
    prepare_splits(config.for_data(), encoder, source.tokenizer, seed=0, began=0)
    return time.monotonic() - began


def time_trl(data: Path, scratch: str) -> float:
    """It labels whole chats, which is less work than finding the answers."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), hidden_size=64, num_hidden_layers=0)
    )  # it is never run
    config = trl.SFTConfig(scratch, max_length=CUTOFF, use_cpu=True, bf16=False)
    began = time.monotonic()
    rows = datasets.load_dataset("json", data_files=str(data), cache_dir=scratch, split="train")
    trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return time.monotonic() - began


def measure(tool: str, folder: Path, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        data = write_records(Path(scratch, "chats.jsonl"), chats(folder, count))
        command = [sys.executable, __file__, str(data), "--run", tool]
        return json.loads(subprocess.check_output(command).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--no_scaling", action="store_true", help="leave out the run at ten times the rows")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        seconds = {"llmtune": time_llmtune, "trl": time_trl}[args.run](args.folder, str(args.folder.parent))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": seconds, "peak GB": peak / 1e9}))
        return
    runs = [("trl", args.rows), ("llmtune", args.rows)]
    if not args.no_scaling:
        runs.append(("llmtune", 10 * args.rows))
    print_table({f"{tool}, {count:,} chats": measure(tool, args.folder, count) for tool, count in runs})


if __name__ == "__main__":
    main()
