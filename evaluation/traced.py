"""Traces jobs of real size on fake tensors. It needs no GPU and no weights.

python evaluation/traced.py              # every job
python evaluation/traced.py 8b-lora      # some jobs
"""

import argparse
import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import llmtune
from harness import synthetic
from harness.commands import print_table
from published_shapes import PUBLISHED

GIB = 2**30


@dataclass(frozen=True)
class Job:
    model: str
    gpus: str
    length: int = 2048
    examples: int = 2  # of each GPU in a step
    flags: dict = field(default_factory=dict)


QLORA, FSDP, FULL = {"quantization_bit": 4}, {"fsdp": True}, {"finetuning_type": "full"}
JOBS = {
    # With ample memory.
    "8b-lora": Job("llama-8b", "H100"),
    "8b-qlora": Job("llama-8b", "H100", flags=QLORA),
    "8b-lora-128k": Job("llama-8b", "H100", 131072, 1),
    "qwen3.5-9b": Job("qwen3.5-9b", "H100"),
    "gpt-oss-20b": Job("gpt-oss-20b", "H100"),
    "qwen3-30b-a3b": Job("qwen3-30b-a3b", "H100"),
    "70b-qlora": Job("llama-70b", "2x48GB", flags=QLORA | FSDP),
    "8b-full-32k": Job("llama-8b", "8xH100", 32768, 1, FULL | FSDP),
    "8b-grpo-8k": Job("llama-8b", "8xH100", 512, 1, {"stage": "grpo", "max_new_tokens": 8192}),
    # With torchtune's published peak as the memory for tensors.
    "8b-qlora-7.4": Job("llama-8b", "7.4GiB", flags=QLORA),
    "8b-lora-16.2": Job("llama-8b", "16.2GiB"),
    "70b-lora-27.6": Job("llama-70b", "8x27.6GiB", flags=FSDP),
    # The longest contexts.
    "8b-lora-500k": Job("llama-8b", "80GB", 500_000, 1),
    "8b-full-1m": Job("llama-8b", "8x80GB", 1_000_000, 1, FULL | FSDP | {"sequence_parallel_size": 8}),
}


def settings_of(job: Job, scratch: Path) -> dict:
    """Writes the model's config and tokenizer, and makes records of exactly the job's length."""
    folder, shape = scratch / job.model, PUBLISHED[job.model]
    if not folder.exists():
        synthetic.model_config(shape).save_pretrained(folder)
        synthetic.tokenizer(512).save_pretrained(folder)
    count = job.examples * int(job.gpus.partition("x")[0] if "x" in job.gpus else 1)
    texts = [f"w{10 + index} " + "w9 " * (job.length - 2) for index in range(count)]
    settings = {"stage": "pt", "dataset": [{"text": text} for text in texts], "cutoff_len": job.length}
    if job.flags.get("stage") == "grpo":
        settings = {
            "dataset": [{"prompt": text} for text in texts],
            "reward_function": lambda completions: [0],
        }
    settings |= {"model_name_or_path": folder, "per_device_train_batch_size": job.examples}
    return settings | {"gradient_accumulation_steps": 1, "gpus": job.gpus} | job.flags


def trace(job: Job, scratch: Path) -> dict:
    settings, began = settings_of(job, scratch), time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        found = llmtune.check(**settings).findings
    memory, step = found["memory"], found["step"]
    return {
        "peak, GiB": memory["estimate_bytes"] / GIB,
        "of which tensors": (memory["estimate_bytes"] - memory["parts"]["program"]) / GIB,
        "TFLOP": step["flops"] / 1e12,
        "launches": step["launches"],
        "host waits": step["host_waits"],
        "seconds to answer": time.process_time() - began,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    with tempfile.TemporaryDirectory() as scratch:
        print_table({name: trace(JOBS[name], Path(scratch)) for name in parser.parse_args().jobs or JOBS}, 4)


if __name__ == "__main__":
    main()
