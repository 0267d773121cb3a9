"""Makes what every contender of a work is given: the model in one type, and llmtune's ids and labels."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmark.works import Work

REWARD_FUNCTION = f"{Path(__file__).parent / 'measuring.py'}:token_sum"
_COPY = """
import sys, transformers
name, folder, dtype = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
model.save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
layers = sum(each.numel() for each in model.model.layers.parameters())
print(layers, model.lm_head.weight.numel(), file=open(f"{folder}.sizes", "w"))
"""


def prepare(work: Work, args: argparse.Namespace, scratch: Path) -> dict:
    """This process imports no torch, since a child's peak memory starts at its parent's."""
    if (job := scratch / "job.json").exists():
        return json.loads(job.read_bytes())
    scratch.mkdir(parents=True, exist_ok=True)
    model, dtype = args.work_dir / "model", "bfloat16" if args.bf16 else "float32"
    if not (sizes := model.with_suffix(".sizes")).exists():
        subprocess.run([sys.executable, "-c", _COPY, args.model, model, dtype], check=True)
    shared = {
        "model_name_or_path": str(model),
        "bf16": args.bf16,
        "num_train_epochs": 1,
        "save_strategy": "no",
    }
    rate = 2e-5 if work.flags.get("finetuning_type") == "full" else 2e-4
    flags = shared | {"dataset": str(args.folder.resolve() / work.data), "learning_rate": rate} | work.flags
    if flags["stage"] == "grpo":
        flags["reward_function"] = REWARD_FUNCTION
    if flags["stage"] == "ppo":
        pairs, flags["reward_model"] = args.folder / "bench" / "pair16.json", str(scratch / "rm")
        _llmtune(**shared, stage="rm", dataset=pairs, max_samples=1, output_dir=scratch / "rm")
        _llmtune(
            "export", model_name_or_path=scratch / "rm", export_dir=scratch / "classifier", export_dtype=dtype
        )
    found = json.loads(
        _llmtune("check", **flags, micro_batch_tokens=10**6, json=True, dump=scratch / "ids.jsonl")
    )
    made = {"flags": flags, "ids": str(scratch / "ids.jsonl"), "classifier": str(scratch / "classifier")}
    made["operations"] = _operations(flags, found, *map(int, sizes.read_text().split()))
    job.write_text(json.dumps(made))
    return made


def _operations(flags: dict, found: dict, layers: int, head: int) -> float:
    """Those of the linear layers that the work needs, with shared prefixes once and whole-length answers."""
    tokens, targets = found["tokens"], found["trained_tokens"]
    if new := flags.get("max_new_tokens"):
        answers = flags.get("num_generations", 1)
        targets = found["examples"] * answers * new
        tokens = tokens * answers + targets
    trained = 3 if flags.get("finetuning_type") == "full" else 2  # products for each, forward and backward
    # Passes through the layers and through the head: sampling, reference, reward, and then training.
    frozen, frozen_head = {"dpo": (1, 1), "grpo": (1, 1), "ppo": (3, 2)}.get(flags["stage"], (0, 0))
    trained *= flags.get("ppo_epochs", 1)
    computed = tokens * (1 - found["share_saved_by_sharing"])
    return 2 * (layers * computed * (frozen + trained) + head * targets * (frozen_head + trained))


def _llmtune(*command: str, **flags: object) -> bytes:
    words = [*command, *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run([sys.executable, "-m", "llmtune", *words], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout
