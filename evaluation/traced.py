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

import torch
from transformers import AutoModelForCausalLM

import llmtune
from harness import synthetic
from harness.commands import print_table
from llmtune.data.batches import AttentionPlan
from llmtune.training.memory.budget import GPU_SLACK
from llmtune.training.memory.fake_gpu import visible_pairs
from published_shapes import PUBLISHED
from traced_stock import StockModel

GIB = 2**30


@dataclass(frozen=True)
class Job:
    model: str
    gpus: str
    length: int = 2048
    examples: int = 2  # of each GPU in a step
    flags: dict = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.length + self.flags.get("max_new_tokens", 0)

    @property
    def sequences(self) -> int:
        return self.examples * self.flags.get("num_generations", 1)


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
    "8b-grpo-8k": Job(
        "llama-8b", "8xH100", 512, 1, {"stage": "grpo", "max_new_tokens": 8192, "num_generations": 8}
    ),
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
            "dataset": [{"prompt": text, "response": "w9"} for text in texts],
            "reward_function": "text",
        }
    settings |= {"model_name_or_path": folder, "per_device_train_batch_size": job.examples}
    return settings | {"gradient_accumulation_steps": 1, "gpus": job.gpus} | job.flags


def least_flops(job: Job) -> float:
    """Counts a GPU's products with nothing recomputed: two passes for a frozen weight, and else three."""
    config = synthetic.model_config(PUBLISHED[job.model])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    weights = sum(
        weight[0].numel() * config.num_experts_per_tok if "experts." in name else weight.numel()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and "embed" not in name
    )
    plan = AttentionPlan.of([job.tokens], [job.tokens])
    types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    windows = [config.sliding_window if "sliding" in kind else None for kind in types if "linear" not in kind]
    attention = (
        4
        * config.num_attention_heads
        * config.head_dim
        * sum(visible_pairs(plan, window) for window in windows)
    )
    passes = 3 if job.flags.get("finetuning_type") == "full" else 2
    return job.sequences * (2 * passes * weights * job.tokens + 3 * attention)


def trace(job: Job, scratch: Path) -> tuple[dict, dict]:
    """Returns the job's figures, and the findings on its memory."""
    settings, began = settings_of(job, scratch), time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        found = llmtune.check(**settings).findings
    memory, step = found["memory"], found["step"]
    row = {
        "seconds to answer": time.process_time() - began,
        "peak, GiB": memory["estimate_bytes"] / GIB,
        "TFLOP": step["flops"] / 1e12,
        "of the least": step["flops"] / least_flops(job),
        "launches": step["launches"],
        "host waits": step["host_waits"],
    }
    return row, memory


def trace_stock(job: Job, memory: dict) -> dict:
    """Takes the fastest setting that fits, beside the same weights and optimizer as llmtune's."""
    model, parts = StockModel(PUBLISHED[job.model], job.flags), memory["parts"]
    resident = sum(parts[name] for name in ("weights", "gradients and optimizer", "program"))
    length, sequences = job.tokens, job.sequences
    for size, checkpoints in dict.fromkeys([(sequences, False), (1, False), (sequences, True), (1, True)]):
        usage = model.trace(size, length, checkpoints)
        if (peak := resident + usage.peak * GPU_SLACK) <= memory["available_bytes"]:
            break
    return {
        "stock's peak, GiB": peak / GIB,
        "TFLOP": usage.flops * sequences / size / 1e12,
        "launches": usage.launches * sequences / size,
        "host waits": usage.waits * sequences / size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--alone", action="store_true", help="leaves out stock transformers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        traces = {name: trace(JOBS[name], Path(scratch)) for name in args.jobs or JOBS}
    print_table({name: row for name, (row, _) in traces.items()}, digits=5)
    # This comes last, because Liger patches transformers' classes. It has no way to split a sequence.
    names = [name for name in traces if "sequence_parallel_size" not in JOBS[name].flags]
    if names and not args.alone:
        print_table({name: trace_stock(JOBS[name], traces[name][1]) for name in names}, digits=5)


if __name__ == "__main__":
    main()
